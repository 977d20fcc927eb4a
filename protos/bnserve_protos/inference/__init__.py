"""The messages of the Open Inference Protocol, under a protobuf package of our own."""
