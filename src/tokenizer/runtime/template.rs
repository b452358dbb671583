//! Renders a conversation with a model's chat template, as transformers' `apply_chat_template` does.

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value as Json, json};

use super::{Keys, jinja};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::tokenizer::{CHAT_TEMPLATE, check_template_size};

const DEFAULT: &str = "chat_template";
const TOOL_USE: &str = "chat_template.tool_use";

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    variables: Json,
}

impl ChatTemplate {
    pub fn of(model: &Model) -> Result<Self> {
        if !model.metadata.contains_key(CHAT_TEMPLATE) {
            let fault = fault!("it holds a conversation, and the model has no chat template");
            return Err(fault.hint("use plain text, or records with `text`"));
        }
        let mut environment = jinja::environment();
        for name in [DEFAULT, TOOL_USE] {
            if let Some(source) =
                model.metadata.get(&format!("tokenizer.{name}")).and_then(|it| it.as_str())
            {
                check_template_size(&format!("`{name}`"), source.len())?;
                let added = environment.add_template_owned(name, jinja::rewrite(source));
                added.map_err(|cause| fault!("the model's chat template is not valid: {cause}"))?;
            }
        }
        let keys = Keys(&model.metadata);
        let tokens = keys.texts("tokens")?;
        let roles = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
        let variable = |(role, key): (&str, &str)| {
            let text = String::from_utf8_lossy(tokens.get(keys.id(key)? as usize)?);
            Some((format!("{role}_token"), text))
        };
        Ok(Self { environment, variables: roles.into_iter().filter_map(variable).collect() })
    }

    /// llama.cpp defines these two for any model.
    pub(super) fn with_bos_and_eos(mut self) -> Self {
        for name in ["bos_token", "eos_token"] {
            self.variables[name] = self.variables[name].as_str().unwrap_or_default().into();
        }
        self
    }

    /// `tools` is a list of their schemas, or null.
    pub fn render(&self, messages: &[Json], tools: Json) -> Result<String> {
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| !tools.is_null());
        let mut context = self.variables.clone();
        context["messages"] = messages.into();
        (context["tools"], context["documents"]) = (tools, Json::Null);
        context["add_generation_prompt"] = json!(false);
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok);
        let text = template.and_then(|template| template.render(Serde(&context)));
        text.map_err(|cause| fault!("the model's chat template fails on it: {cause}"))
    }
}
