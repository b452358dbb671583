//! States a tokenizer as GGUF's `tokenizer.*` keys.

mod algorithm;
mod chat;
mod frame;
mod special;
mod stop;
mod vocabulary;

pub use algorithm::{write_names, write_settings};
pub use chat::{chat_templates, check_bos, supply_template};
pub use special::special_tokens;
pub use stop::stray_stop;
pub use vocabulary::write_vocabulary;
