//! Round trips, and the files that must be refused.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::read::parse;
use super::*;

fn tensor(name: &str, extents: &[usize], kind: GgmlType) -> (String, Shape, GgmlType) {
    (name.into(), Shape::new(extents.to_vec()).unwrap(), kind)
}

fn file(header: &Header) -> Vec<u8> {
    let mut bytes = header.to_bytes();
    bytes.resize(header.file_bytes(), 0);
    bytes
}

fn aligned(bytes: u32) -> Metadata {
    [("general.alignment".into(), Value::U32(bytes))].into()
}

fn sample() -> Header {
    let tensors = [tensor("one", &[3, 32], GgmlType::Q8_0), tensor("two", &[7], GgmlType::F32)];
    Header::lay_out(aligned(64), tensors).unwrap()
}

/// The fault of the sample with `patch` written `skip` bytes after the text `marker`.
fn patched(marker: &str, skip: usize, patch: &[u8]) -> String {
    let mut bytes = file(&sample());
    let at = bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap();
    bytes[at + skip..][..patch.len()].copy_from_slice(patch);
    parse(&bytes).unwrap_err().message
}

#[test]
fn the_layout_is_the_specified_one() {
    let header = sample();
    let expected: [&[u8]; 6] = [
        b"GGUF\x03\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0",
        b"\x11\0\0\0\0\0\0\0general.alignment\x04\0\0\0\x40\0\0\0",
        b"\x03\0\0\0\0\0\0\0one\x02\0\0\0\x20\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0",
        b"\x08\0\0\0\0\0\0\0\0\0\0\0",
        b"\x03\0\0\0\0\0\0\0two\x01\0\0\0\x07\0\0\0\0\0\0\0\0\0\0\0\x80\0\0\0\0\0\0\0",
        &[0; 57],
    ];
    assert_eq!(header.to_bytes(), expected.concat());
    assert_eq!([header.tensors[0].offset, header.tensors[1].offset], [192, 320]);
    assert_eq!(header.file_bytes(), 384);
}

#[test]
fn damage_is_named() {
    for (found, expected) in [
        (parse(b"").unwrap_err().message, "is empty"),
        (patched("GGUF", 0, &[0; 24]), "zeros in place of"),
        (patched("GGUF", 0, b"PK\x03\x04"), "not a GGUF file"),
        (patched("GGUF", 4, &[0, 0, 0, 3]), "big-endian"),
        (patched("GGUF", 4, &[1]), "version 1"),
        (patched("GGUF", 8, &[0xff; 8]), "tensors, over the limit"),
        (patched("GGUF", 16, &[0xff; 8]), "keys, over the limit"),
        (patched("alignment", 9, &[13]), "key `general.alignment`: unknown value type 13"),
        (patched("alignment", 9, &[5]), "must be a u32"),
        (patched("alignment", 13, &[0]), "is 0, but must be a power of two"),
        (patched("alignment", 13, &[48]), "is 48, but must be a power of two"),
        (patched("two", 0, b"one"), "two tensors named `one`"),
        (patched("two", 3, &[5]), "`two` has 5 axes"),
        (patched("two", 7, &[0xff; 8]), "more than 2^48"),
        (patched("two", 15, &[99]), "`two` has the unknown type id 99"),
        (patched("two", 15, &[8]), "`two` has rows of 7"),
        (patched("two", 19, &[96]), "not a multiple of the alignment 64"),
        (patched("two", 19, &[64]), "`one` and `two` overlap"),
    ] {
        assert!(found.contains(expected), "{found:?} lacks {expected:?}");
    }
}

#[test]
fn every_cut_is_refused_but_the_last_padding() {
    let (header, bytes) = (sample(), file(&sample()));
    let end = header.tensors[1].range().end;
    for length in 1..end {
        assert!(parse(&bytes[..length]).unwrap_err().message.contains("cut short"), "{length}");
    }
    assert_eq!(parse(&bytes[..end]), Ok(header));
}

#[test]
fn repeated_keys_and_deep_or_long_arrays_are_refused() {
    let with = |values: [Value; 2]| {
        let metadata = ["key-a", "key-b"].map(String::from).into_iter().zip(values).collect();
        file(&Header::lay_out(metadata, []).unwrap())
    };
    let deep = (0..8).fold(Array::U8(vec![]), |inner, _| Array::Array(vec![inner]));
    assert!(parse(&with([Value::U8(0), deep.into()])).unwrap_err().message.contains("nested"));

    let mut bytes = with([Array::strings([""; 0]).into(), Value::U8(0)]);
    bytes[65] = b'a';
    assert_eq!(parse(&bytes).unwrap_err().message, "the key `key-a` appears twice");
    bytes[48] = 1;
    assert!(parse(&bytes).unwrap_err().message.contains("over the limit of 4194304 items"));
}

#[test]
fn a_header_may_fill_its_limit_but_not_pass_it() {
    let of_bytes = |total: usize| {
        // No tensors and one key, whose string takes the rest.
        let start =
            b"GGUF\x03\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0k\x08\0\0\0";
        let opening = [&start[..], &((total - start.len() - 8) as u64).to_le_bytes()].concat();
        let mut bytes = vec![0; total];
        bytes[..opening.len()].copy_from_slice(&opening);
        parse(&bytes).map(|header| header.metadata.len()).map_err(|fault| fault.message)
    };
    assert_eq!(of_bytes(128 << 20), Ok(1));
    assert!(of_bytes((128 << 20) + 1).unwrap_err().contains("over the limit of 128 MiB"));
}

#[test]
fn what_ggml_cannot_load_is_not_laid_out() {
    let lay_out = |metadata, tensor| Header::lay_out(metadata, [tensor]);
    assert!(lay_out(aligned(32), tensor(&"n".repeat(63), &[1; 4], GgmlType::F32)).is_ok());
    for (metadata, tensor, expected) in [
        (aligned(32), tensor(&"n".repeat(64), &[1], GgmlType::F32), "has 64 bytes"),
        (aligned(32), tensor("n", &[1; 5], GgmlType::F32), "has 5 axes"),
        (aligned(32), tensor("n", &[2, 48], GgmlType::Q4_0), "does not divide"),
        (aligned(0), tensor("n", &[1], GgmlType::F32), "power of two"),
    ] {
        assert!(lay_out(metadata, tensor).unwrap_err().message.contains(expected), "{expected}");
    }
}

#[test]
fn offsets_pass_four_gigabytes() {
    let tensors = ["a", "b"].map(|name| tensor(name, &[1 << 16, 1 << 16], GgmlType::F16));
    let header = Header::lay_out(Metadata::new(), tensors).unwrap();
    assert_eq!(header.tensors[1].offset - header.tensors[0].offset, 1 << 33);
    assert_eq!(header.file_bytes(), header.to_bytes().len() + (1 << 34));
}

/// A value of every type, made from one number and one text.
fn values(n: i64, text: &str) -> Vec<Value> {
    let arrays = vec![
        Array::U8(vec![n as _; 3]),
        Array::I8(vec![n as _]),
        Array::U16(vec![n as _; 2]),
        Array::I16(vec![n as _]),
        Array::U32(vec![]),
        Array::I32(vec![n as _]),
        Array::F32(vec![n as _]),
        Array::Bool(vec![n < 0, true]),
        Array::String(vec![text.into(), n.to_le_bytes().into()]),
        Array::U64(vec![n as _]),
        Array::I64(vec![n]),
        Array::F64(vec![n as _]),
    ];
    let scalars = [
        Value::U8(n as _),
        Value::I8(n as _),
        Value::U16(n as _),
        Value::I16(n as _),
        Value::U32(n as _),
        Value::I32(n as _),
        Value::F32(n as _),
        Value::Bool(n < 0),
        text.into(),
        Array::Array(arrays.clone()).into(),
        Value::U64(n as _),
        Value::I64(n),
        Value::F64(n as _),
    ];
    arrays.into_iter().map(Value::from).chain(scalars).collect()
}

prop_compose! {
    fn headers()(
        number: i64,
        text: String,
        alignment in 0..8u32,
        tensors in vec((select(GgmlType::ALL), vec(0..4usize, 1..5)), 0..5),
    ) -> Header {
        let mut metadata = aligned(1 << alignment);
        metadata.extend((0..).map(|index| format!("k{index}")).zip(values(number, &text)));
        let tensors = tensors.into_iter().enumerate().map(|(index, (kind, mut extents))| {
            *extents.last_mut().unwrap() *= kind.block();
            tensor(&format!("t{index}"), &extents, kind)
        });
        Header::lay_out(metadata, tensors).unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn reading_inverts_writing(header in headers()) {
        prop_assert_eq!(parse(&file(&header)), Ok(header));
    }

    #[test]
    fn a_mutated_header_is_refused_or_stays_inside_its_file(
        header in headers(),
        changes in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let (mut bytes, length) = (file(&header), header.to_bytes().len());
        for (at, byte) in changes {
            bytes[at.index(length)] = byte;
        }
        for tensor in parse(&bytes).map_or(Vec::new(), |header| header.tensors) {
            prop_assert!(tensor.range().end <= bytes.len());
        }
    }
}
