// npm install && node normalize.js [HOST:PORT]
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const protos = loader.loadSync("bnserve_protos/v1/batch_norm_service.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: Number,
});
const { BatchNormService, SessionService } = grpc.loadPackageDefinition(protos).bnserve.v1;

const address = process.argv[2] ?? "localhost:50051";
const sessions = new SessionService(address, grpc.credentials.createInsecure());
const batchNorm = new BatchNormService(address, grpc.credentials.createInsecure());
const createSession = promisify(sessions.createSession).bind(sessions);
const forward = promisify(batchNorm.forward).bind(batchNorm);

const tensor = (shape, values) => ({
  dtype: "D_TYPE_FLOAT32",
  shape,
  data: Buffer.from(Float32Array.from(values).buffer),
});
// A copy, since the bytes inside a message need not be aligned.
const values = ({ data }) => [...new Float32Array(Uint8Array.from(data).buffer)];

const session = { model: "node-example", layer: "bn1" };
await createSession({ session, settings: { channels: { sizes: [2] } } });

// Sending this again with the same request id would not count the batch twice.
const x = tensor([2, 2], [9, 0, 11, 4]);
const trained = await forward({ session, x, training: true, requestId: randomUUID() });
const inferred = await forward({ session, x });

console.log(JSON.stringify({ trained: values(trained.y), inferred: values(inferred.y) }));
