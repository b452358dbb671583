//! adapter_config.json, read as peft's `LoraConfig` reads it.

use fancy_regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Result, fault};

/// The keys that matter only to training, or that the tensors themselves settle. peft overrides
/// `fan_in_fan_out` by the kind of module, and so does pipe.
const WITHOUT_EFFECT: [&str; 16] = [
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
    "velora_config",
];

/// The values of `init_lora_weights` that leave the base weights alone. PiSSA, OLoRA and others
/// subtract from them, so their adapters fit only that changed base.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub(super) struct LoraConfig {
    rank: PerModule<usize>,
    alpha: PerModule<f64>,
    use_rslora: bool,
    pub use_dora: bool,
    pub lora_bias: bool,
    pub ensure_weight_tying: bool,
    pub modules_to_save: Vec<String>,
    target_modules: Option<Modules>,
    exclude_modules: Option<Modules>,
    layers_to_transform: Vec<usize>,
    target_parameters: Vec<String>,
}

impl LoraConfig {
    pub fn new(keys: Map<String, Value>) -> Result<Self> {
        let mut keys = Keys(keys);
        match keys.take::<String>("peft_type")?.as_deref() {
            Some("LORA") => {}
            Some(other) => {
                return Err(fault!("`peft_type` is {other}, and pipe merges only LORA")
                    .hint(MERGE_WITH_PEFT));
            }
            None => return Err(fault!("`peft_type` is absent, so peft did not save it")),
        }
        if let Some(Value::String(method)) = keys.take("init_lora_weights")?
            && !PLAIN_INITIALISATIONS.contains(&&*method.to_lowercase())
        {
            let fault = fault!("`init_lora_weights` is {method:?}, which changes the base weights");
            return Err(fault.hint(MERGE_WITH_PEFT));
        }
        let config = Self {
            rank: keys.per_module("r", "rank_pattern", 8)?,
            alpha: keys.per_module("lora_alpha", "alpha_pattern", 8.0)?,
            use_rslora: keys.take("use_rslora")?.unwrap_or_default(),
            use_dora: keys.take("use_dora")?.unwrap_or_default(),
            lora_bias: keys.take("lora_bias")?.unwrap_or_default(),
            ensure_weight_tying: keys.take("ensure_weight_tying")?.unwrap_or_default(),
            modules_to_save: keys.take("modules_to_save")?.unwrap_or_default(),
            target_modules: keys.modules("target_modules")?,
            exclude_modules: keys.modules("exclude_modules")?,
            layers_to_transform: keys.layers("layers_to_transform")?,
            target_parameters: keys.take("target_parameters")?.unwrap_or_default(),
        };
        keys.refuse_the_rest()?;
        Ok(config)
    }

    pub fn rank(&self, module: &str) -> usize {
        self.rank.of(module)
    }

    /// What B·A is multiplied by: α/r, or α/√r for rsLoRA (Kalajdzievski, 2023).
    pub fn scaling(&self, module: &str) -> f32 {
        let rank = self.rank(module) as f64;
        (self.alpha.of(module) / if self.use_rslora { rank.sqrt() } else { rank }) as f32
    }

    /// Whether the module was trained as a copy of its own, which shares no tied weight.
    pub fn saves_module(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|name| module.ends_with(name))
    }

    pub fn targets_parameter(&self, parameter: &str) -> bool {
        ends_in_one_of(parameter, &self.target_parameters)
    }

    /// Whether peft would apply the adapter's tensors for this module.
    pub fn targets_module(&self, module: &str) -> bool {
        let layers = &self.layers_to_transform;
        let mut indices = module.split('.').filter_map(|word| word.parse().ok()).peekable();
        let is_in_layers = layers.is_empty()
            || indices.peek().is_none()
            || indices.any(|index| layers.contains(&index));
        is_in_layers
            && self.target_modules.as_ref().is_none_or(|targets| targets.contain(module))
            && !self.exclude_modules.as_ref().is_some_and(|excluded| excluded.contain(module))
    }
}

const MERGE_WITH_PEFT: &str = "merge it with peft's `merge_and_unload()`, and load the result";

/// A setting, and the patterns of the modules that have another value. The first match wins.
struct PerModule<T> {
    usual: T,
    patterns: Vec<(Regex, T)>,
}

impl<T: Copy> PerModule<T> {
    fn of(&self, module: &str) -> T {
        let matching = self.patterns.iter().find(|(pattern, _)| matches(pattern, module));
        matching.map_or(self.usual, |(_, value)| *value)
    }
}

enum Modules {
    Pattern(Box<Regex>),
    Suffixes(Vec<String>),
}

impl Modules {
    fn contain(&self, module: &str) -> bool {
        match self {
            Self::Pattern(pattern) => matches(pattern, module),
            Self::Suffixes(suffixes) => ends_in_one_of(module, suffixes),
        }
    }
}

fn ends_in_one_of(name: &str, suffixes: &[String]) -> bool {
    let mut starts = suffixes.iter().filter_map(|suffix| name.strip_suffix(suffix));
    starts.any(|start| start.is_empty() || start.ends_with('.'))
}

fn matches(pattern: &Regex, name: &str) -> bool {
    pattern.is_match(name).unwrap_or(false)
}

fn whole_name(key: &str, pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})$")).map_err(|cause| fault!("`{key}`: {pattern}: {cause}"))
}

/// The keys that have not been read yet.
struct Keys(Map<String, Value>);

impl Keys {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| fault!("`{key}`: {cause}"))
    }

    fn per_module<T: DeserializeOwned>(
        &mut self,
        key: &str,
        patterns_key: &str,
        default: T,
    ) -> Result<PerModule<T>> {
        let stated: indexmap::IndexMap<String, T> = self.take(patterns_key)?.unwrap_or_default();
        let patterns = stated.into_iter().map(|(pattern, value)| {
            Ok((whole_name(patterns_key, &format!(r"(.*\.)?({pattern})"))?, value))
        });
        let patterns = patterns.collect::<Result<_>>()?;
        Ok(PerModule { usual: self.take(key)?.unwrap_or(default), patterns })
    }

    fn modules(&mut self, key: &str) -> Result<Option<Modules>> {
        if !self.0.get(key).is_some_and(Value::is_string) {
            return Ok(self.take(key)?.map(Modules::Suffixes));
        }
        let pattern = self.take::<String>(key)?.filter(|it| !it.eq_ignore_ascii_case("all-linear"));
        pattern.map(|it| Ok(Modules::Pattern(whole_name(key, &it)?.into()))).transpose()
    }

    fn layers(&mut self, key: &str) -> Result<Vec<usize>> {
        match self.0.get(key).is_some_and(Value::is_number) {
            true => Ok(Vec::from_iter(self.take(key)?)),
            false => Ok(self.take(key)?.unwrap_or_default()),
        }
    }

    /// peft's other variants, and those that it adds later, are off when null, false or empty.
    fn refuse_the_rest(self) -> Result<()> {
        let is_off = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(keys) => keys.is_empty(),
            other => other.is_null() || other == false,
        };
        match self.0.iter().find(|(key, it)| !is_off(it) && !WITHOUT_EFFECT.contains(&&***key)) {
            Some((key, _)) => {
                Err(fault!("`{key}` is set, which pipe cannot merge").hint(MERGE_WITH_PEFT))
            }
            None => Ok(()),
        }
    }
}
