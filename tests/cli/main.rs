//! End-to-end tests: each runs the binary in a temporary folder. One file per behaviour.

mod importance;
mod init;
mod inspect;
mod load_folder;
mod load_gguf;
mod load_hub;
mod load_shards;
mod load_tokenizer;
mod mnn;
mod quantize;
mod safetensors_files;
mod stats;
mod support;

mod gguf_output;
mod locks;
mod publishing;
mod resuming;
mod running;
mod transforms;
