"""Small models of transformers, diffusers and timm, with random weights, and inputs for them."""

from functools import partial

import diffusers
import timm
import torch
import transformers

#: Each configuration takes those of these that it has.
SMALL = {
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "d_ff"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "intermediate_size_mlp"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "max_position_embeddings": 32,
    "use_cache": False,
}


def tokens():
    return {"input_ids": torch.randint(3, 32, (2, 8))}


def two_texts():
    return tokens() | {"decoder_input_ids": torch.randint(3, 32, (2, 5))}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def of_transformers(kind, inputs=tokens, **options):
    cls = transformers.CONFIG_MAPPING[kind]
    known = {*cls.__dataclass_fields__, *cls.attribute_map}
    config = cls(**{name: value for name, value in SMALL.items() if name in known} | options)
    return transformers.AutoModel.from_config(config), inputs()


def detr():
    stages = {"hidden_sizes": [16, 16], "depths": [1, 1], "out_features": ["stage2"]}
    backbone = transformers.ResNetConfig(embedding_size=8, **stages)
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    return of_transformers("detr", pixels, backbone_config=backbone, num_queries=4, **sizes)


def of_timm(name, **options):
    return timm.create_model(name, num_classes=4, **options), {"x": torch.randn(2, 3, 64, 64)}


def of_diffusers(name, shapes, **options):
    inputs = {
        key: torch.randn(shape) if shape else torch.tensor([3, 500])
        for key, shape in shapes.items()
    }
    return getattr(diffusers, name)(**options), inputs


LATENTS = {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": (2, 5, 16), "timestep": None}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4}
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
HYBRID = ["linear_attention", "full_attention"]
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}

TRANSFORMERS = {
    **{kind: {} for kind in ("bert", "gpt2", "deberta", "llama", "qwen3", "qwen3_moe", "gemma2")},
    **{kind: {} for kind in ("gemma3_text", "phi3", "olmo", "olmo2", "granite", "helium")},
    **{kind: {} for kind in ("nemotron", "gpt_oss", "glm4")},
    "cohere": {"use_qk_norm": True},
    "llama4_text": {"num_experts_per_tok": 1},
    "t5": {"inputs": two_texts},
    "mamba": {},
    "mamba2": {"num_heads": 4, "n_groups": 2, "state_size": 4, "chunk_size": 4},
    "bamba": {"attn_layer_indices": [1], "mamba_n_groups": 2, **MAMBA},
    "falcon_h1": {"mamba_rms_norm": True, "mamba_d_ssm": 64, **MAMBA},
    "qwen3_next": {"layer_types": HYBRID},
    "imagegpt": {},
    "vitdet": {"inputs": pixels, "image_size": 32, "residual_block_indices": [0]},
    "bit": {
        "inputs": pixels,
        "embedding_size": 8,
        "hidden_sizes": [32],
        "depths": [1],
        "num_groups": 2,
    },
}
TIMM = {
    "test_efficientnet": {},
    "test_efficientnet_gn": {},
    "test_efficientnet_ln": {},
    "test_byobnet": {},
    "test_resnet": {},
    "test_vit4": {"img_size": 64, "depth": 2},
    "test_mambaout": {},
    "convnext_atto_rms": STAGES,
    "convnextv2_atto": STAGES,
    "poolformerv2_s12": {},
}
DIFFUSERS = {
    "UNet2DModel": (
        {"sample": (2, 3, 8, 8), "timestep": None},
        {
            "down_block_types": ("DownBlock2D", "KDownBlock2D"),
            "up_block_types": ("UpBlock2D", "UpBlock2D"),
            "resnet_time_scale_shift": "scale_shift",
            **BLOCKS,
            "block_out_channels": (32, 32),
        },
    ),
    "AutoencoderKL": ({"sample": (2, 3, 8, 8)}, BLOCKS | {"block_out_channels": (8,)}),
    "AutoencoderKLWan": (
        {"sample": (1, 3, 5, 8, 8)},
        {
            "base_dim": 8,
            "dim_mult": [1, 1, 1],
            "num_res_blocks": 1,
            "temperal_downsample": [True] * 2,
        },
    ),
    "DiTTransformer2DModel": (
        {"hidden_states": (2, 4, 8, 8), "timestep": None, "class_labels": None},
        {"sample_size": 8, **HEADS},
    ),
    "SD3Transformer2DModel": (
        {"pooled_projections": (2, 8), **LATENTS},
        {"joint_attention_dim": 16, "caption_projection_dim": 24, "pooled_projection_dim": 8}
        | {"qk_norm": "rms_norm", **HEADS},
    ),
    "SanaTransformer2DModel": (
        LATENTS,
        {"num_cross_attention_heads": 2, "cross_attention_head_dim": 12, "cross_attention_dim": 24}
        | {"caption_channels": 16, **HEADS},
    ),
    "AuraFlowTransformer2DModel": (
        LATENTS,
        {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 16}
        | {"num_attention_heads": 2, "attention_head_dim": 12, "caption_projection_dim": 24},
    ),
    "WanTransformer3DModel": (
        LATENTS | {"hidden_states": (2, 4, 2, 4, 4)},
        {"text_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 8, **HEADS},
    ),
}

#: Each gives a model and its keyword arguments.
ARCHITECTURES = {
    **{kind: partial(of_transformers, kind, **each) for kind, each in TRANSFORMERS.items()},
    "detr": detr,
    **{name: partial(of_timm, name, **each) for name, each in TIMM.items()},
    **{name: partial(of_diffusers, name, a, **b) for name, (a, b) in DIFFUSERS.items()},
}
