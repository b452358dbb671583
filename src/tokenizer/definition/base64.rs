//! Standard Base64, in which tokenizers' files keep bytes.

pub fn decode(text: &str) -> Option<Vec<u8>> {
    let (mut bytes, mut bits, mut count) = (Vec::new(), 0u16, 0);
    for letter in text.trim_end_matches('=').bytes() {
        let digit = match letter {
            b'A'..=b'Z' => letter - b'A',
            b'a'..=b'z' => letter - b'a' + 26,
            b'0'..=b'9' => letter - b'0' + 52,
            b'+' => 62,
            b'/' => 63,
            _ => return None,
        };
        (bits, count) = (bits << 6 | u16::from(digit), count + 6);
        if count >= 8 {
            count -= 8;
            bytes.push((bits >> count) as u8);
        }
    }
    // One letter alone is less than a byte.
    (count < 6).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_length_of_the_last_group_decodes() {
        for (text, bytes) in
            [("", &b""[..]), ("YQ==", b"a"), ("YTk=", b"a9"), ("+/8A", b"\xfb\xff\0")]
        {
            assert_eq!(decode(text).as_deref(), Some(bytes));
        }
        assert_eq!([decode("YWJjZ"), decode("Y Q=")], [None, None]);
    }
}
