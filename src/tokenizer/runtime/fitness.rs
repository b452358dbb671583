//! Checks that a model can hold a chat: its template renders, and a turn ends with a stop token.

use serde_json::{Value as Json, json};

use super::end_of_generation::{NAMES, is_exempt};
use super::{ChatTemplate, Fragment, Keys, Specials};
use crate::error::{Fault, Result, fault};
use crate::model::Model;
use crate::tokenizer::{CHAT_TEMPLATE, TokenType};

const TURNS: [(&str, &str); 4] = [
    ("user", "Question1"),
    ("assistant", "Answer1"),
    ("user", "Question2"),
    ("assistant", "Answer2"),
];

/// llama.cpp also stops at the tokens with these roles.
const STOPPING: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

pub(crate) fn check_ids(model: &Model) -> Result<()> {
    let count = model.tokens().len();
    let is_id = |key: &str| key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id");
    let ids = model.metadata.iter().filter(|(key, _)| is_id(key) && count > 0);
    let mut ids = ids.filter_map(|(key, id)| Some((key, id.as_usize()?)));
    // Some converters write −1 for a token that the model lacks.
    match ids.find(|it| it.1 >= count && it.1 != u32::MAX as usize) {
        Some((key, id)) => Err(fault!("`{key}` is {id}, and the vocabulary has {count} tokens")),
        None => Ok(()),
    }
}

/// Returns a warning if the template renders, but not the conversation.
pub(crate) fn check_chat(model: &Model) -> Result<Option<Fault>> {
    // llama.cpp also takes the name of one of its own templates.
    let source = model.metadata.get(CHAT_TEMPLATE).and_then(|it| it.as_str());
    if !source.is_some_and(|it| it.contains('{')) || model.tokens().is_empty() {
        return Ok(None);
    }
    let template = ChatTemplate::of(model)?.with_bos_and_eos();
    let render = |content: fn(&str) -> Json| {
        let messages = TURNS.map(|(role, text)| json!({ "role": role, "content": content(text) }));
        template.render(&messages, Json::Null)
    };
    // The templates of some models with towers take only lists of parts.
    let both =
        [render(|text| json!(text)), render(|text| json!([{ "type": "text", "text": text }]))];
    if let Some(text) = both.iter().flatten().find(|it| it.contains(TURNS[2].1)) {
        return check_ending(model, text).map(|()| None);
    }
    let [plain, _] = both;
    plain.map_err(|fault| fault.about("a plain conversation"))?;
    Ok(Some(fault!("the chat template leaves out what the user says")))
}

fn check_ending(model: &Model, conversation: &str) -> Result<()> {
    let (keys, tokens) = (Keys(&model.metadata), model.tokens());
    let name = |id: u32| tokens.get(id as usize).and_then(|it| str::from_utf8(it).ok());
    // Some families end a turn with the token that opens the next, and some end the last otherwise.
    let after = |turn: usize| conversation.split_once(TURNS[turn].1).map_or("", |it| it.1);
    let endings = [after(3), after(1).split_once(TURNS[2].1).map_or("", |it| it.0)];
    let has = |text: &str| tokens.iter().any(|it| it == text.as_bytes());
    let mut stops = STOPPING.iter().filter_map(|role| name(keys.id(role)?)).chain(NAMES);
    if stops.any(|it| endings.iter().any(|end| end.contains(it)) && has(it) && !is_exempt(it, has))
    {
        return Ok(());
    }
    // Where the last turn ends in no control token, the model's own EOS is left to end it.
    let control = |fragment| match fragment {
        Fragment::Token(id)
            if keys.kinds().get(id as usize) == Some(&(TokenType::Control as i32)) =>
        {
            Some(id)
        }
        _ => None,
    };
    let Some(id) = Specials::new(keys)?.partition(endings[0], true).into_iter().find_map(control)
    else {
        return Ok(());
    };
    let fault = fault!(
        "the chat template ends a turn with {:?} ({id}), which is no stop token, so an answer would \
         never end",
        name(id).unwrap_or_default()
    );
    Err(fault.hint(format!("set `metadata = {{ \"tokenizer.ggml.eot_token_id\" = {id} }}`")))
}
