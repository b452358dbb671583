//! Keeps a name from a file or a user plain text, wherever it is written.

/// Escapes control characters, so that a name from a file cannot steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    let shown = |character: char| match character {
        '\n' => "\n".into(),
        _ if character.is_control() => character.escape_default().to_string(),
        _ => character.to_string(),
    };
    text.chars().map(shown).collect()
}

/// Escapes text for Markdown, a cell of a table included.
pub(crate) fn markdown(text: &str) -> String {
    let characters: Vec<_> = text.chars().collect();
    let in_word = |at: Option<usize>| {
        at.and_then(|at| characters.get(at)).is_some_and(|it| it.is_alphanumeric())
    };
    let escaped = |(at, &character): (usize, &char)| match character {
        '_' if in_word(at.checked_sub(1)) && in_word(Some(at + 1)) => "_".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '$' | '#' => {
            format!("\\{character}")
        }
        _ if character.is_control() => format!("&#{};", u32::from(character)),
        _ => character.to_string(),
    };
    characters.iter().enumerate().map(escaped).collect()
}

/// One word of a shell's command, on one line.
pub(crate) fn shell_word(text: &str) -> String {
    let text = text.replace(char::is_control, "?");
    shlex::try_quote(&text).expect("it has no NUL").into()
}

/// A name that any file system, shell and URL takes as it is.
pub(crate) fn file_stem(name: &str) -> String {
    let stem = name.replace(|it: char| !it.is_alphanumeric() && !"-_.".contains(it), "_");
    match stem.trim_start_matches(['-', '.']).trim_end_matches('.') {
        "" => "model".into(),
        stem => stem[..stem.floor_char_boundary(160)].into(),
    }
}
