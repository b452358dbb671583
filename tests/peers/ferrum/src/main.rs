//! Prints, as JSON, the Hadamard transform that ferrum reads from a GGUF file.
#![deny(warnings)]

use ferrum_quantization::gguf::NativeGgufFile;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = NativeGgufFile::open(std::env::args().nth(1).ok_or("name a GGUF file")?)?;
    println!("{}", serde_json::to_string(&file.hadamard())?);
    Ok(())
}
