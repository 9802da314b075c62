//! Pinned pages across fork: an experiment that confirms they stay put, and a memory manager that keeps them so.
