//! End-to-end tests: each runs the binary in a temporary folder. One file per behaviour.

mod calibrate;
mod damage;
mod evaluate;
mod gguf_output;
mod importance;
mod init;
mod inspect;
mod load_adapter;
mod load_adapter_kinds;
mod load_folder;
mod load_gguf;
mod load_hub;
mod load_hub_access;
mod load_hub_downloads;
mod load_settings;
mod load_shards;
mod load_tokenizer;
mod load_weights;
mod locks;
mod mnn;
mod pipelines;
mod publishing;
mod quantize;
mod resuming;
mod running;
mod safetensors_files;
mod sharing_out;
mod stats;
mod strength;
#[cfg(unix)]
mod submitting;
mod support;
mod target;
mod transforms;
