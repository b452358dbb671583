//! Streams of fields of 1 to 8 bits, most significant bit first. Eight fields fill whole bytes.

/// Bytes that go at an offset.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub offset: usize,
    pub bytes: Vec<u8>,
}

impl Piece {
    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

pub(super) fn stream_bytes(fields: usize, bits: u8) -> usize {
    (fields * usize::from(bits)).div_ceil(8)
}

/// Packs `fields` as the part of a stream that starts at field `first`. The bits of other fields in
/// its first and last byte are zero.
pub(crate) fn pack(fields: &[u8], bits: u8, first: usize) -> Piece {
    let (width, lead) = (usize::from(bits), first % 8);
    let mut padded = [&[0; 8][..lead], fields].concat();
    padded.resize(padded.len().next_multiple_of(8), 0);
    let mut bytes = vec![0; padded.len() / 8 * width + 8];
    for (index, eight) in padded.as_chunks::<8>().0.iter().enumerate() {
        let word = eight.iter().fold(0, |word, &field| word << width | u64::from(field));
        bytes[index * width..][..8].copy_from_slice(&(word << (64 - 8 * width)).to_be_bytes());
    }
    bytes.truncate(stream_bytes(lead + fields.len(), bits));
    bytes.drain(..lead * width / 8);
    Piece { offset: first * width / 8, bytes }
}

/// The fields of a stream from field `first` on, the padding at its end included.
pub(super) fn unpack(stream: &[u8], bits: u8, first: usize) -> impl Iterator<Item = u8> {
    let width = usize::from(bits);
    (first * width..stream.len() * 8).step_by(width).map(move |bit| {
        let next = stream.get(bit / 8 + 1).copied().unwrap_or(0);
        (u16::from_be_bytes([stream[bit / 8], next]) << (bit % 8) >> (16 - width)) as u8
    })
}
