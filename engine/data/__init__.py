"""Images in, batches out: sources -> decoded uint8 cache -> resident batches, or a stream."""
