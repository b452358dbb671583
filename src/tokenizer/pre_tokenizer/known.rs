//! Every `tokenizer.ggml.pre` that llama.cpp loads.

use super::patterns::*;
use super::{PreTokenizer, Text};

/// `names` has spaces between them.
pub const fn known(names: &'static str, patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer {
        names,
        patterns,
        runs: None,
        text: Text::Bytes,
        is_caseless: false,
        ignores_merges: false,
        adds_bos: false,
        adds_separator: false,
    }
}

/// A name that pipe runs and never chooses, since another serves for the same definition.
const fn only_run(names: &'static str, runs: &'static [&'static str]) -> PreTokenizer {
    known(names, &[]).run_as(runs)
}

impl PreTokenizer {
    const fn run_as(self, runs: &'static [&'static str]) -> Self {
        Self { runs: Some(runs), ..self }
    }

    const fn over(self, text: Text) -> Self {
        Self { text, ..self }
    }

    const fn caseless(self) -> Self {
        Self { is_caseless: true, ..self }
    }

    const fn whole_words(self) -> Self {
        Self { ignores_merges: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn with_separator(self) -> Self {
        Self { adds_separator: true, ..self }
    }
}

pub const GEMMA4: PreTokenizer =
    only_run("gemma4 granite-embed-multi-311m", &[LINES]).over(Text::Gemma4).with_bos();

/// Of the entries that fit a definition equally, the first is chosen.
pub const KNOWN: &[PreTokenizer] = &[
    known(
        "gpt-2 phi-2 mpt olmo jais exaone4 granite-docling trillion gigachat a.x-4.0 mellum \
         modern-bert jina-es jina-de jina-v2-es jina-v2-de",
        &[GPT2],
    ),
    only_run("roberta-bpe jina-v1-en jina-v2-code", &[GPT2]).with_separator(),
    known(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
        &[EACH_DIGIT, GPT2],
    ),
    known("llama-bpe llama3 llama-v3 lfm2 midm-2.0 jina-v5-nano", &[LLAMA3])
        .whole_words()
        .with_bos(),
    known("glm4 glm5", &[LLAMA3]).whole_words(),
    known("dbrx smaug-bpe chatglm-bpe", &[LLAMA3]),
    known(
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open \
         grok-2 bailingmoe bailingmoe2 llada-moe",
        &[QWEN2],
    ),
    known("qwen35", &[QWEN35]),
    known("seed-coder", &[SEED_CODER]),
    known("tekken pixtral", &[TEKKEN]).whole_words().with_bos(),
    known("tekken-num3", &[TEKKEN_NUM3]).whole_words().with_bos(),
    only_run("nemotron-3.5-embed", &[TEKKEN]).over(Text::Unescaped).whole_words().with_bos(),
    known("gpt-4o llama4 minimax-m2 kanana2 talkie", &[GPT4O]),
    only_run("inkling2 granite-embed-multi-97m", &[GPT4O]).whole_words(),
    known("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", &[THREE_DIGITS, CJK, DEEPSEEK3]),
    known("spark2_5", &[THREE_DIGITS, CJK, SPARK, EACH_DIGIT]),
    known("minicpm5", &[THREE_DIGITS, MINICPM5]).whole_words(),
    known("k2-horizon", &[K2_HORIZON]),
    known("jais-2", &[JAIS2]),
    known("exaone-moe", &[EXAONE_MOE]),
    known("ufakzeka", &[UFAKZEKA]),
    known("zonos3", &[ZONOS3]),
    known("bloom poro-chat gpt3-finnish", &[BLOOM]),
    known("viking", &[BLOOM, EACH_DIGIT]),
    known("chameleon", CHAMELEON).with_bos(),
    // llama.cpp only approximates the definitions from here on.
    known("kimi-k2", &[KIMI]).run_as(&[RUN_KIMI]),
    known("tiny_aya cohere2moe", &[AYA_DIGITS, GPT4O])
        .run_as(&[RUN_DIGIT_GROUPS, GPT4O])
        .caseless(),
    known("flint", &[THREE_DIGITS, CJK, FLINT]).caseless(),
    known("youtu", &[YOUTU_SCRIPTS, YOUTU])
        .run_as(&[RUN_YOUTU_SCRIPTS, YOUTU])
        .caseless()
        .whole_words(),
    known("afmoe", AFMOE).run_as(&[RUN_DIGIT_GROUPS, RUN_AFMOE_SCRIPTS, DEEPSEEK3]),
    known("laguna", &[LAGUNA, QWEN2]).run_as(&[LINES, QWEN2]),
    known("superbpe", &[DIGITS, SUPERBPE]).run_as(&[DIGITS, RUN_SUPERBPE]),
    known("deepseek-coder", &[LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, EACH_DIGIT])
        .run_as(&[LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", RUN_DEEPSEEK_CJK, EACH_DIGIT]),
    known(
        "deepseek-llm",
        &[LINE_BREAK, DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, EACH_DIGIT],
    )
    .run_as(&[
        LINE_BREAK,
        DEEPSEEK_LETTERS,
        RUN_DEEPSEEK_PUNCTUATION,
        r"\s+$",
        RUN_DEEPSEEK_CJK,
        DIGITS,
    ]),
    known("falcon", &[PUNCTUATION, GPT2, DIGITS, ASCII_TRIPLE]).run_as(&[
        PUNCTUATION,
        GPT2,
        ASCII_TRIPLE,
    ]),
    known("falcon3", &[PUNCTUATION, GPT2, EACH_DIGIT]).run_as(&[LLAMA3]).whole_words().with_bos(),
    known("falcon-h1", &[PUNCTUATION, TEKKEN, ASCII_DIGIT])
        .run_as(&[LLAMA3])
        .whole_words()
        .with_bos(),
    only_run("default", &[DEFAULT_PUNCTUATION, GPT2, DIGITS, ASCII_TRIPLE]),
    // These merge characters and not bytes.
    GEMMA4,
    only_run("sarvam-moe domyn-small", &[LINES]).over(Text::Pieces),
    only_run("mmbert", &[LINES]).over(Text::Metaspace),
    only_run("soprano", &[EACH_DIGIT, SOPRANO]).over(Text::Folded),
    only_run("whitespace", &[r"\S+"]).over(Text::Plain),
];
