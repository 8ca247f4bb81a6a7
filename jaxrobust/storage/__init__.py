"""Bytes on disk: atomic files, arrays without pickle, and the journal of a resumable run."""
