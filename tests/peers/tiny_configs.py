"""A tiny config of each architecture. Sizes differ from each other, and windows and clamps are small enough to act."""

SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
SIZES |= dict(max_position_embeddings=256)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, rope_theta=1e3)
LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=5e5)
LLAMA3 |= dict(original_max_position_embeddings=8192)
LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75)
LONG_ROPE |= dict(short_factor=[1.0, 1.1, 1.3, 1.6, 2.0, 2.5], long_factor=[1.0, 2.0, 4.0, 8.0, 16.0, 32.0])
GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=16)
GEMMA3_ROPE = dict(
    full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
    sliding_attention=dict(rope_type="default", rope_theta=1e3),
)
QWEN3_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, head_dim=32, norm_topk_prob=True)
GRANITE = dict(attention_multiplier=0.2, embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=2.0)
DEEPSEEK = dict(num_key_value_heads=4, q_lora_rank=96, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=16)
DEEPSEEK |= dict(v_head_dim=32, first_k_dense_replace=1, moe_intermediate_size=32, n_shared_experts=2)
DEEPSEEK |= dict(n_routed_experts=12, n_group=3, topk_group=2, num_experts_per_tok=3)
DEEPSEEK_YARN = YARN | dict(mscale=0.7, mscale_all_dim=0.7, beta_fast=32.0, beta_slow=1.0)
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
M_ROPE = dict(rope_type="default", rope_theta=1e3, mrope_section=[6, 5, 5], mrope_interleaved=True)
QWEN2_VL = dict(rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=[2, 3, 3]), rms_norm_eps=1e-6)
HALF_M_ROPE = M_ROPE | dict(mrope_section=[3, 3, 2], partial_rotary_factor=0.5)
DELTA = dict(linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=6)
DELTA |= dict(head_dim=32, layer_types=[LINEAR, FULL])
QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
QWEN_SHARED = QWEN_EXPERTS | dict(shared_expert_intermediate_size=96)
QWEN_VISION = dict(depth=2, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=64, patch_size=4)
QWEN_VISION |= dict(num_position_embeddings=16)
QWEN4 = dict(hc_count=3, hc_lowrank=32, ple_layer_ids=[1], heads_per_ngram=1, ngram_vocab_size_base=50)
QWEN4 |= dict(make_ngram_vocab_size_divisible_by=16, split_ngram_parts=2, output_gate_type="sigmoid")
QWEN4 |= dict(indexer_n_heads=12, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=16, indexer_compress_ratio=4)
GEMMA4 = dict(head_dim=16, global_head_dim=32, sliding_window=16, final_logit_softcapping=3.0)
GEMMA4_PER_LAYER = dict(hidden_size_per_layer_input=32, use_double_wide_mlp=True, num_kv_shared_layers=2)
GEMMA4_PER_LAYER |= dict(num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32)
GEMMA4_EXPERTS |= dict(attention_k_eq_v=True, num_global_key_value_heads=1, hidden_size_per_layer_input=0)
GPT_OSS = dict(head_dim=32, sliding_window=16, num_local_experts=4, num_experts_per_tok=2)
GLM_EXPERTS = dict(first_k_dense_replace=1, moe_intermediate_size=32, n_routed_experts=6, num_experts_per_tok=2)
GLM_EXPERTS |= dict(routed_scaling_factor=1.5)
INDEXED = dict(num_key_value_heads=4, q_lora_rank=96, kv_lora_rank=32, qk_nope_head_dim=32, v_head_dim=32)
INDEXED |= dict(index_topk=16, index_head_dim=64, index_n_heads=12, num_hidden_layers=3)
GLM5 = dict(linear_head_dim=32, linear_num_heads=4, index_kpool=4, swiglu_limit=1.5, hc_sinkhorn_iters=3)
GLM5 |= dict(layer_types=[LINEAR, FULL, FULL], indexer_types=["full", "full", "shared"])
GLM5 |= dict(mlp_layer_types=["dense", "sparse", "sparse"])
DEEPSEEK4 = dict(num_key_value_heads=1, head_dim=32, qk_rope_head_dim=16, q_lora_rank=96, o_groups=2, o_lora_rank=32)
DEEPSEEK4 |= dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, intermediate_size=32)
DEEPSEEK4 |= dict(index_topk=4, index_head_dim=64, index_n_heads=12, sliding_window=16, swiglu_limit=1.5)
DEEPSEEK4 |= dict(num_hidden_layers=3, compress_ratios=[0, 4, 128], num_hash_layers=1, hc_sinkhorn_iters=3)
DEEPSEEK4 |= dict(rope_parameters=YARN, rope_theta=1e3, compress_rope_theta=4e3)
NEMOTRON = dict(head_dim=32, mamba_num_heads=8, mamba_head_dim=24, ssm_state_size=16, n_groups=2)
NEMOTRON_EXPERTS = dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, moe_latent_size=32)
NEMOTRON_EXPERTS |= dict(moe_shared_expert_intermediate_size=96, routed_scaling_factor=1.5)
LFM2 = dict(layer_types=["conv", FULL])
MAMBA = dict(mamba_n_heads=8, mamba_d_state=16, layer_types=[LINEAR, FULL], position_embedding_type="nope")
NO_EXPERTS = dict(num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=96)
MINISTRAL = YARN | dict(original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
PIXTRAL = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=2, head_dim=16)
PIXTRAL |= dict(model_type="pixtral", image_size=32, patch_size=4, hidden_act="silu")
MUSE = dict(head_dim=32, sliding_window=16, final_logit_softcapping=3.0, qk_scale_factor=1.5, output_multiplier=0.8)
LLAMA4 = dict(head_dim=16, num_local_experts=4, intermediate_size=32, intermediate_size_mlp=96, num_hidden_layers=4)
LLAMA4 |= dict(interleave_moe_layer_step=2, rope_parameters=LLAMA3, max_position_embeddings=131072)


def with_vision(text, vision):
    return dict(text_config=text, vision_config=vision, image_token_id=1, video_token_id=2)


# A name, then transformers' `model_type`, the kind of tokenizer and the config.
MODELS = {
    "llama": ("llama", "pieces", SIZES | dict(attention_bias=True, mlp_bias=True)),
    "llama3": ("llama", "bpe", SIZES | dict(
        rope_parameters=LLAMA3, head_dim=128, max_position_embeddings=131072, tie_word_embeddings=True)),
    "mistral": ("mistral", "pieces", SIZES | dict(head_dim=32)),
    "mixtral": ("mixtral", "pieces", SIZES | dict(num_local_experts=4)),
    "qwen2": ("qwen2", "bpe", SIZES | dict(rope_parameters=YARN)),
    "qwen3": ("qwen3", "bpe", SIZES | dict(head_dim=32, tie_word_embeddings=True)),
    "qwen3moe": ("qwen3_moe", "bpe", SIZES | QWEN3_MOE),
    "gemma2": ("gemma2", "pieces", SIZES | GEMMA),
    "gemma3": ("gemma3_text", "pieces", SIZES | GEMMA | dict(num_hidden_layers=6, rope_parameters=GEMMA3_ROPE)),
    "phi3": ("phi3", "pieces", SIZES | dict(original_max_position_embeddings=256)),
    "phi3-long": ("phi3", "pieces", SIZES | dict(original_max_position_embeddings=32, rope_parameters=LONG_ROPE)),
    "gpt2": ("gpt2", "bpe", dict(n_embd=64, n_layer=2, n_head=4, n_positions=256, n_ctx=256)),
    "olmo2": ("olmo2", "bpe", SIZES),
    "smollm3": ("smollm3", "bpe", SIZES | dict(num_hidden_layers=4)),
    "granite": ("granite", "bpe", SIZES | GRANITE | dict(attention_bias=True, tie_word_embeddings=True)),
    "deepseek-v3": ("deepseek_v3", "bpe", SIZES | DEEPSEEK | dict(rope_parameters=DEEPSEEK_YARN)),
    "deepseek-v3-lite": ("deepseek_v3", "bpe", SIZES | DEEPSEEK | dict(
        q_lora_rank=None, v_head_dim=16, n_group=1, topk_group=1, norm_topk_prob=False)),
    "qwen35": ("qwen3_5", "bpe", with_vision(SIZES | DELTA | dict(rope_parameters=HALF_M_ROPE), QWEN_VISION)),
    "qwen35moe": ("qwen3_5_moe_text", "bpe", SIZES | DELTA | QWEN_SHARED | dict(rope_parameters=HALF_M_ROPE)),
    "qwen3next": ("qwen3_next", "bpe", SIZES | DELTA | QWEN_SHARED),
    "qwen3vl": ("qwen3_vl", "bpe", with_vision(
        SIZES | dict(head_dim=32, rope_parameters=M_ROPE), QWEN_VISION | dict(deepstack_visual_indexes=[1]))),
    "qwen3vlmoe": ("qwen3_vl_moe", "bpe", with_vision(
        SIZES | QWEN_EXPERTS | dict(head_dim=32, rope_parameters=M_ROPE, moe_intermediate_size=96),
        QWEN_VISION | dict(deepstack_visual_indexes=[0, 1]))),
    "qwen4exp": ("qwen4_exp_text", "bpe", SIZES | DELTA | QWEN_SHARED | QWEN4 | dict(rope_parameters=HALF_M_ROPE)),
    "gemma4": ("gemma4_text", "bpe", SIZES | GEMMA4 | GEMMA4_PER_LAYER),
    "gemma4-moe": ("gemma4_text", "bpe", SIZES | GEMMA4 | GEMMA4_EXPERTS | dict(layer_types=[SLIDING, FULL])),
    "gpt-oss": ("gpt_oss", "bpe", SIZES | GPT_OSS | dict(rope_parameters=YARN | dict(truncate=True))),
    "glm4moe": ("glm4_moe", "bpe", SIZES | GLM_EXPERTS | dict(head_dim=32, use_qk_norm=True, attention_bias=True)),
    "glm-dsa": ("glm_moe_dsa", "bpe", SIZES | GLM_EXPERTS | INDEXED | dict(
        qk_rope_head_dim=16, indexer_types=["full", "shared", "full"])),
    "glm5-next": ("glm5_next", "bpe", with_vision(
        SIZES | GLM_EXPERTS | INDEXED | GLM5, dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2,
                                                   out_hidden_size=64, projection_intermediate_size=32))),
    "deepseek4": ("deepseek_v4", "bpe", SIZES | DEEPSEEK4),
    "nemotron-h": ("nemotron_h", "bpe", SIZES | NEMOTRON | dict(layers_block_type=[FULL, "mlp", LINEAR])),
    "nemotron-h-moe": ("nemotron_h", "bpe", SIZES | NEMOTRON | NEMOTRON_EXPERTS | dict(
        layers_block_type=[FULL, LINEAR, "moe"])),
    "lfm2": ("lfm2", "bpe", SIZES | LFM2 | dict(intermediate_size=130, block_multiple_of=32)),
    "lfm2moe": ("lfm2_moe", "bpe", SIZES | LFM2 | QWEN_EXPERTS | dict(num_dense_layers=1)),
    "granitehybrid": ("granitemoehybrid", "bpe", SIZES | GRANITE | MAMBA | dict(
        num_local_experts=4, intermediate_size=32, shared_intermediate_size=96)),
    "granitehybrid-dense": ("granitemoehybrid", "bpe", SIZES | GRANITE | MAMBA | NO_EXPERTS),
    "mistral3": ("mistral3", "bpe", dict(image_token_index=1, vision_config=PIXTRAL, text_config=SIZES | dict(
        model_type="ministral3", head_dim=32, rope_parameters=MINISTRAL, max_position_embeddings=64))),
    "minimax-m2": ("minimax_m2", "bpe", SIZES | dict(
        head_dim=32, rotary_dim=16, num_local_experts=4, num_experts_per_tok=2)),
    "muse-glimmer": ("muse_glimmer", "bpe", with_vision(SIZES | MUSE, dict(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2))
        | dict(projector_hidden_size=32, out_hidden_size=128)),
    "llama4": ("llama4_text", "bpe", SIZES | LLAMA4),
    "qwen2vl": ("qwen2_5_vl", "bpe", with_vision(
        SIZES | QWEN2_VL,
        dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64, patch_size=4))),
    "qwen2moe": ("qwen2_moe", "bpe", SIZES | QWEN_SHARED),
    "olmo3": ("olmo3", "bpe", SIZES | dict(sliding_window=16, layer_types=[SLIDING, FULL], rope_parameters=dict(
        full_attention=YARN, sliding_attention=dict(rope_type="default", rope_theta=1e3)))),
    "olmoe": ("olmoe", "bpe", SIZES | dict(num_key_value_heads=4, num_experts=4, num_experts_per_tok=2)),
    "command-r": ("cohere", "bpe", SIZES | dict(logit_scale=0.5)),
    "cohere2": ("cohere2", "bpe", SIZES | dict(logit_scale=0.5, sliding_window=16, layer_types=[SLIDING, FULL])),
    "glm4": ("glm4", "bpe", SIZES | dict(head_dim=32)),
    "qwen2vl-2": ("qwen2_vl", "bpe", with_vision(
        SIZES | QWEN2_VL, dict(depth=1, embed_dim=32, hidden_size=64, num_heads=2))),
    "granitemoe": ("granitemoe", "bpe", SIZES | GRANITE | dict(num_local_experts=4, tie_word_embeddings=True)),
    "granite-micro": ("granitemoehybrid", "bpe", SIZES | GRANITE | NO_EXPERTS | dict(
        layer_types=[FULL, FULL], position_embedding_type="rope")),
    "mistral-small": ("mistral3", "bpe", dict(
        image_token_index=1, tie_word_embeddings=False, vision_config=PIXTRAL,
        text_config=SIZES | dict(model_type="mistral", head_dim=32, sliding_window=None))),
    "seed-oss": ("seed_oss", "bpe", SIZES | dict(head_dim=32)),
}  # fmt: skip

ENCODER = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, hidden_act="gelu_new")

# Rerankers, which have all that an embedding model has.
ENCODERS = {
    "bert": ("bert", ENCODER | dict(max_position_embeddings=160, num_labels=8)),
    "xlm-roberta": ("xlm-roberta", ENCODER | dict(max_position_embeddings=162, num_labels=8, type_vocab_size=1)),
}
