//! The stage on small models in memory.
