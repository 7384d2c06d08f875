"""Many different architectures at tiny size, with nothing random in their forward pass.

Seed torch before `build()` and before `batch(step)`. Then `loss(model(*args, **kwargs))` is a scalar.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

BATCH, LENGTH, TARGET_LENGTH = 4, 16, 12
VOCAB, WIDTH, CLASSES, IMAGE_SIZE = 120, 32, 5, 32
PAD, BOS, EOS, FIRST_WORD = 0, 1, 2, 3
IGNORED = -100


@dataclass(frozen=True)
class Architecture:
    family: str
    build: Callable[[], nn.Module]
    batch: Callable[[int], tuple[tuple, dict]]
    loss: Callable[[Any], Tensor]


# Batches


def padded_tokens(step, length=LENGTH):
    """Ids and their mask. One row is full; the others end early, each at a place that moves with the step."""
    lengths = length - (torch.arange(BATCH) + step) % BATCH * (1 + step % 2)
    mask = torch.arange(length) < lengths[:, None]
    ids = torch.randint(FIRST_WORD, VOCAB, (BATCH, length))
    ids[torch.arange(BATCH), lengths - 1] = EOS
    return ids.masked_fill(~mask, PAD), mask.long()


def transcript(step):
    ids, mask = padded_tokens(step + 1, TARGET_LENGTH)
    return ids.masked_fill(mask == 0, IGNORED)


def text_batch(make_targets):
    def batch(step):
        ids, mask = padded_tokens(step)
        return (), {"input_ids": ids, "attention_mask": mask, **make_targets(step, ids, mask == 0)}

    return batch


@text_batch
def next_tokens(step, ids, padding):
    prompt = torch.arange(LENGTH) < 2 + step % 3
    return {"labels": ids.masked_fill(padding | prompt, IGNORED)}


@text_batch
def masked_tokens(step, ids, padding):
    return {"labels": ids.masked_fill(padding | (torch.rand(ids.shape) > 0.3), IGNORED)}


@text_batch
def tagged_tokens(step, ids, padding):
    return {"labels": torch.randint(CLASSES, ids.shape).masked_fill(padding, IGNORED)}


@text_batch
def classified_text(step, ids, padding):
    return {"labels": torch.randint(CLASSES, (BATCH,)).index_fill(0, torch.tensor(step % BATCH), IGNORED)}


@text_batch
def answer_spans(step, ids, padding):
    starts = torch.randint(LENGTH // 4, (BATCH,))
    return {"start_positions": starts, "end_positions": starts + 2}


@text_batch
def translations(step, ids, padding):
    return {"labels": transcript(step)}


@text_batch
def captioned_images(step, ids, padding):
    return {"pixel_values": images(), "return_loss": True}


def in_float64(case):
    def batch(step):
        args, kwargs = case.batch(step)
        return args, {name: x.double() if x.is_floating_point() else x for name, x in kwargs.items()}

    return Architecture(case.family, lambda: case.build().double(), batch, case.loss)


def images():
    return torch.randn(BATCH, 3, IMAGE_SIZE, IMAGE_SIZE)


def classified_images(step):
    return (), {"pixel_values": images(), "labels": torch.randint(CLASSES, (BATCH,))}


def segmented_images(step):
    labels = torch.randint(CLASSES, (BATCH, IMAGE_SIZE, IMAGE_SIZE))
    labels[step % BATCH, : IMAGE_SIZE // 2] = 255  # Segmentation's ignored label
    return (), {"pixel_values": images(), "labels": labels}


def transcribed_spectrograms(step):
    return (), {"input_features": torch.randn(BATCH, 16, 2 * LENGTH), "labels": transcript(step)}


def classified_spectrograms(step):
    return (), {"input_values": torch.randn(BATCH, 32, 16), "labels": torch.randint(CLASSES, (BATCH,))}


def classified_waveforms(step):
    return (), {"input_values": torch.randn(BATCH, 400), "labels": torch.randint(CLASSES, (BATCH,))}


def transcribed_waveforms(step):
    return (), {"input_values": torch.randn(BATCH, 800), "labels": transcript(step)}


# Hugging Face models

RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_rate|drop_connect|jitter|spec_augment")


def switch_off_randomness(config):
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            switch_off_randomness(value)
        elif RANDOMNESS.search(key) and isinstance(value, int | float):
            setattr(config, key, type(value)(0))


def hugging_face(family, default_batch, **shared):
    """A maker of one family's architectures. Classes go by name, so that only those in use are imported."""

    def architecture(class_name, sizes=None, batch=default_batch, **settings):
        def build():
            model_class = getattr(transformers, class_name)
            config = model_class.config_class(**(shared | (sizes or {}) | settings))
            switch_off_randomness(config)
            return model_class(config).train()

        return Architecture(family, build, batch, attrgetter("loss"))

    return architecture


TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
STACK = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
LAYERS = STACK | {"intermediate_size": 2 * WIDTH}
TEXT = LAYERS | {"max_position_embeddings": 2 * LENGTH}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = LAYERS | {"image_size": IMAGE_SIZE, "patch_size": 8}
GPT = {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 2 * LENGTH}
T5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": 2 * WIDTH, "num_layers": 2, "num_heads": 4}
TWO_STACKS = {"d_model": WIDTH} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 2 * WIDTH}.items()
}
BART = TWO_STACKS | {"max_position_embeddings": 2 * LENGTH}
STAGES = {"hidden_sizes": [WIDTH, 2 * WIDTH], "depths": [1, 1]}
WAVEFORM = LAYERS | {"conv_dim": (16, 16), "conv_kernel": (10, 4), "conv_stride": (5, 4)}
WAVEFORM |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
CONTRASTIVE = {"text_config": TEXT | TOKENS, "vision_config": PATCHES}
# Those with a balancing loss add it. It is made large, so that its gradient is not lost among the others.
ROUTED = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
NARROW = ROUTED | {"moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}

mixture = hugging_face("experts", next_tokens, **TOKENS, initializer_range=0.2)
decoder = hugging_face("decoder", next_tokens, **TOKENS)
encoder = hugging_face("encoder", masked_tokens, **TOKENS, num_labels=CLASSES)
encoder_decoder = hugging_face("encoder-decoder", translations, **TOKENS, decoder_start_token_id=BOS)
vision = hugging_face("vision", classified_images, num_labels=CLASSES)
audio = hugging_face("audio", classified_waveforms, num_labels=CLASSES)

HUGGING_FACE = {
    "llama": decoder("LlamaForCausalLM", GROUPED),
    "mistral": decoder("MistralForCausalLM", GROUPED, sliding_window=6),
    "qwen2": decoder("Qwen2ForCausalLM", GROUPED),
    "qwen3": decoder("Qwen3ForCausalLM", GROUPED),
    "gemma": decoder("GemmaForCausalLM", GROUPED, num_key_value_heads=1),
    "gemma2": decoder("Gemma2ForCausalLM", GROUPED, sliding_window=6, query_pre_attn_scalar=8),
    "phi": decoder("PhiForCausalLM", TEXT),
    "phi3": decoder("Phi3ForCausalLM", GROUPED),
    "olmo2": decoder("Olmo2ForCausalLM", GROUPED),
    "cohere": decoder("CohereForCausalLM", GROUPED, use_qk_norm=True),
    "gpt2": decoder("GPT2LMHeadModel", GPT),
    "gpt_bigcode": decoder("GPTBigCodeForCausalLM", GPT),
    "gpt_neox": decoder("GPTNeoXForCausalLM", TEXT),
    "gptj": decoder("GPTJForCausalLM", GPT, rotary_dim=4),
    "opt": decoder("OPTForCausalLM", STACK, ffn_dim=2 * WIDTH, word_embed_proj_dim=16, max_position_embeddings=32),
    "bloom": decoder("BloomForCausalLM", STACK),
    "falcon": decoder("FalconForCausalLM", STACK),
    "mamba": decoder("MambaForCausalLM", hidden_size=WIDTH, num_hidden_layers=2, state_size=4),
    "mixtral": mixture("MixtralForCausalLM", ROUTED, num_local_experts=4),
    "qwen2_moe": mixture("Qwen2MoeForCausalLM", NARROW, num_experts=6, shared_expert_intermediate_size=16),
    "qwen3_moe": mixture("Qwen3MoeForCausalLM", NARROW, num_experts=8),
    "olmoe": mixture("OlmoeForCausalLM", ROUTED, num_experts=4),
    "gpt_oss": mixture("GptOssForCausalLM", ROUTED, num_local_experts=4, sliding_window=6),
    "granitemoe": mixture("GraniteMoeForCausalLM", ROUTED, num_local_experts=4),
    "glm4_moe": mixture("Glm4MoeForCausalLM", NARROW | GROUPS),
    "deepseek_v3": mixture("DeepseekV3ForCausalLM", NARROW | GROUPS | LATENT, num_key_value_heads=4, head_dim=4),
    "bert": encoder("BertForMaskedLM", TEXT),
    "roberta": encoder("RobertaForSequenceClassification", TEXT, classified_text),
    "distilbert": encoder("DistilBertForQuestionAnswering", STACK, answer_spans, hidden_dim=2 * WIDTH, num_labels=2),
    "albert": encoder("AlbertForMaskedLM", TEXT, embedding_size=16),
    "electra": encoder("ElectraForTokenClassification", TEXT, tagged_tokens, embedding_size=16),
    "deberta_v2": encoder(
        "DebertaV2ForMaskedLM", TEXT, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": encoder("ModernBertForMaskedLM", TEXT, local_attention=8, cls_token_id=BOS, sep_token_id=EOS),
    "mpnet": encoder("MPNetForMaskedLM", TEXT),
    "convbert": encoder("ConvBertForMaskedLM", TEXT, embedding_size=WIDTH, conv_kernel_size=3),
    "t5": encoder_decoder("T5ForConditionalGeneration", T5),
    "umt5": encoder_decoder("UMT5ForConditionalGeneration", T5),
    "bart": encoder_decoder("BartForConditionalGeneration", BART),
    "pegasus": encoder_decoder("PegasusForConditionalGeneration", BART),
    "vit": vision("ViTForImageClassification", PATCHES),
    "dinov2": vision("Dinov2ForImageClassification", STACK, image_size=IMAGE_SIZE, patch_size=8),
    "swin": vision(
        "SwinForImageClassification",
        image_size=IMAGE_SIZE,
        embed_dim=WIDTH,
        depths=[2, 1],
        num_heads=[2, 4],
        window_size=4,
    ),
    "convnext": vision("ConvNextForImageClassification", STAGES, num_stages=2, layer_scale_init_value=0.5),
    "resnet": vision("ResNetForImageClassification", STAGES, embedding_size=16),
    # Over its 52 batch norms, float32 rounding moves some activations across the kinks of ReLU6.
    "mobilenet_v2": in_float64(vision("MobileNetV2ForImageClassification", depth_multiplier=0.25, output_stride=8)),
    "segformer": vision(
        "SegformerForSemanticSegmentation",
        STAGES,
        segmented_images,
        num_encoder_blocks=2,
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[2, 4],
        mlp_ratios=[2, 2],
        decoder_hidden_size=WIDTH,
    ),
    "clip": vision("CLIPModel", CONTRASTIVE, captioned_images, projection_dim=16),
    "siglip": vision("SiglipModel", CONTRASTIVE, captioned_images),
    "whisper": audio(
        "WhisperForConditionalGeneration",
        TWO_STACKS | TOKENS,
        transcribed_spectrograms,
        num_mel_bins=16,
        max_source_positions=LENGTH,
        max_target_positions=LENGTH,
        decoder_start_token_id=BOS,
    ),
    "wav2vec2": audio("Wav2Vec2ForCTC", WAVEFORM | TOKENS, transcribed_waveforms, ctc_loss_reduction="mean"),
    "hubert": audio("HubertForSequenceClassification", WAVEFORM, classifier_proj_size=16),
    "ast": audio(
        "ASTForAudioClassification", LAYERS, classified_spectrograms, max_length=32, num_mel_bins=16, patch_size=8
    ),
}


# Plain torch models


class TimedResidual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.time = nn.Linear(WIDTH, outputs)
        self.second = nn.Sequential(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, pixels, time):
        return self.skip(pixels) + self.second(self.first(pixels) + self.time(time)[:, :, None, None])


class PixelAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(8, channels)
        self.qkv = nn.Conv2d(channels, 3 * channels, 1)
        self.out = nn.Conv2d(channels, channels, 1)

    def forward(self, pixels):
        query, key, value = self.qkv(self.norm(pixels)).flatten(2).unflatten(1, (3, 4, -1)).mT.unbind(1)
        return pixels + self.out(F.scaled_dot_product_attention(query, key, value).mT.reshape(pixels.shape))


class DiffusionUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -4, WIDTH // 2))
        self.time = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU())
        self.stem = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.encode = TimedResidual(WIDTH, WIDTH)
        self.down = nn.Conv2d(WIDTH, WIDTH, 3, stride=2, padding=1)
        self.middle = TimedResidual(WIDTH, 2 * WIDTH)
        self.attention = PixelAttention(2 * WIDTH)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2 * WIDTH, WIDTH, 3, padding=1))
        self.decode = TimedResidual(2 * WIDTH, WIDTH)
        self.head = nn.Sequential(nn.GroupNorm(8, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 3, 3, padding=1))

    def forward(self, noisy, timesteps, noise):
        angles = timesteps[:, None] * self.frequencies
        time = self.time(torch.cat((angles.sin(), angles.cos()), dim=1))
        fine = self.encode(self.stem(noisy), time)
        coarse = self.attention(self.middle(self.down(fine), time))
        return F.mse_loss(self.head(self.decode(torch.cat((self.up(coarse), fine), dim=1), time)), noise)


def noisy_images(step):
    clean, noise = torch.randn(2, BATCH, 3, 16, 16)
    return (clean + noise, torch.randint(1000, (BATCH,)), noise.clone()), {}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 4, 2, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, attention_mask, labels):
        shifted = F.pad(labels[:, :-1].clamp(min=PAD), (1, 0), value=BOS)
        source, target = (self.embed(ids) + self.positions[: ids.shape[1]] for ids in (input_ids, shifted))
        future = nn.Transformer.generate_square_subsequent_mask(target.shape[1], device=target.device)
        padding = attention_mask == 0
        hidden = self.transformer(
            source, target, tgt_mask=future, src_key_padding_mask=padding, memory_key_padding_mask=padding
        )
        return F.cross_entropy(self.head(hidden).transpose(1, 2), labels, label_smoothing=0.1)


class LstmTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, input_ids, attention_mask, labels):
        hidden, _ = self.lstm(self.embed(input_ids) * attention_mask[..., None])
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


class Recommender(nn.Module):
    """In the manner of DLRM: the dot products of all pairs of features go through an MLP."""

    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(13, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH), nn.ReLU())
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH) for rows in (VOCAB, 37))
        self.history = nn.EmbeddingBag(VOCAB, WIDTH, mode="mean")
        self.register_buffer("pairs", torch.triu_indices(4, 4, offset=1))
        self.top = nn.Sequential(nn.Linear(WIDTH + self.pairs.shape[1], WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, dense, categories, history, offsets, clicks):
        dense = self.bottom(dense)
        looked_up = [table(categories[:, column]) for column, table in enumerate(self.tables)]
        features = torch.stack((dense, *looked_up, self.history(history, offsets)), dim=1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat((dense, products), dim=1)).squeeze(1), clicks)


def click_logs(step):
    bag_sizes = torch.tensor([5, 0, 3, 4]).roll(step)
    history = torch.randint(VOCAB, (int(bag_sizes.sum()),))
    inputs = torch.randn(BATCH, 13), torch.randint(37, (BATCH, 2)), history, bag_sizes.cumsum(0) - bag_sizes
    return inputs, {"clicks": torch.randint(2, (BATCH,)).float()}


def the_output(loss):
    return loss


ARCHITECTURES: dict[str, Architecture] = {
    **HUGGING_FACE,
    "diffusion_unet": Architecture("diffusion", DiffusionUNet, noisy_images, the_output),
    "nn_transformer": Architecture("encoder-decoder", Translator, translations, the_output),
    "lstm": Architecture("recurrent", LstmTagger, tagged_tokens, the_output),
    "dlrm": Architecture("recommender", Recommender, click_logs, the_output),
}
