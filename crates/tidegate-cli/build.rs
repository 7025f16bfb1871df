//! Compiles Envoy's protocols, in Rust, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost_types::{DescriptorProto, field_descriptor_proto::Type};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_files([
        "envoy/service/ratelimit/v3/rls.proto",
        "envoy/service/ext_proc/v3/external_processor.proto",
    ])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("envoy.bin"), compiler.encode_file_descriptor_set())?;

    // Envoy passes on a client's bytes as they came. If one that is not UTF-8 failed the call, Envoy
    // would let that client through. So text is read as bytes, which is the same on the wire.
    let mut files = compiler.file_descriptor_set();
    files.file.iter_mut().flat_map(|file| &mut file.message_type).for_each(text_as_bytes);
    prost_build::Config::new().bytes(["."]).include_file("envoy.rs").compile_fds(files)?;
    Ok(())
}

fn text_as_bytes(message: &mut DescriptorProto) {
    for field in message.field.iter_mut().filter(|field| field.r#type() == Type::String) {
        field.set_type(Type::Bytes);
    }
    message.nested_type.iter_mut().for_each(text_as_bytes);
}
