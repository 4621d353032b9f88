"""From a source to batches on the device: the cache, and the resident, streaming and DALI loaders."""
