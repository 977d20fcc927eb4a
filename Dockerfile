# docker build -t bnserve .
# docker build -t bnserve:cuda --target cuda .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/bnserve/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/bnserve

FROM base AS build
WORKDIR /usr/src/bnserve
COPY . .
RUN python3 -m venv /opt/bnserve && pip install --no-cache-dir '.[postgres,tracing]'
# Compiled kernels are kept for each kind of CPU: on the builder's kind, the server starts at once.
RUN python3 -c 'from bnserve_kernels import device; device.load("cpu").warm()'

FROM build AS build-cuda
RUN pip install --no-cache-dir '.[postgres,tracing,cuda]'

FROM base AS runtime
COPY --from=build --chown=10001:10001 /var/cache/bnserve /var/cache/bnserve
RUN install -d -o 10001 -g 10001 -m 700 /data
# Beyond loopback the server starts only with TLS and a token or client certificates,
# or with BNSERVE_INSECURE=true. [::] is every address, IPv4 or IPv6.
ENV BNSERVE_LISTEN=[::]:50051 \
    BNSERVE_METRICS=[::]:9464 \
    BNSERVE_STORE=/data/store.sqlite
USER 10001:10001
VOLUME ["/data", "/var/cache/bnserve"]
# 50052 is for BNSERVE_DIRECT=[::]:50052.
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python3", "-c", "import http.client, os, sys; port = os.environ['BNSERVE_METRICS'].split(':')[-1]; probe = http.client.HTTPConnection('127.0.0.1', int(port)); probe.request('GET', '/readyz'); sys.exit(probe.getresponse().status != 200)"]
ENTRYPOINT ["bnserve"]
CMD ["serve"]

# CUDA's libraries come as wheels, and NVIDIA's container toolkit brings in the host's driver.
FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/bnserve /opt/bnserve

FROM runtime AS cpu
COPY --from=build /opt/bnserve /opt/bnserve
