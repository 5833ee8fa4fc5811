"""Files on disk: run folders, saved artifacts and the cache of finished batches. Every write is atomic."""
