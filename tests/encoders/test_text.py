import pytest
import torch
from diffusers import WanPipeline
from transformers import AutoTokenizer, T5EncoderModel

from dfm.encoders import describe_pair, load_text_encoder


def test_embeddings_are_the_pipelines_without_the_padding(saved):
    captions = ["  a red &amp;amp;\n square ", "", "cat " * 600, "一只猫"]
    expected, _ = WanPipeline.from_pretrained(saved()).encode_prompt(
        captions, do_classifier_free_guidance=False, max_sequence_length=512
    )
    encoder = load_text_encoder(saved())
    for ours, theirs in zip(encoder.encode(captions), expected, strict=True):
        torch.testing.assert_close(ours, theirs[: len(ours)], atol=1e-4, rtol=0)
        assert not theirs[len(ours) :].any()
    assert [encoder.cuts(caption) for caption in captions] == [False, False, True, False]


def test_the_text_encoders_own_folder_finds_the_tokenizer_beside_it(saved):
    ours, theirs = (load_text_encoder(source).encode(["a cat"])[0] for source in (saved() / "text_encoder", saved()))
    assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_a_t5_from_the_hub():
    name = "google-t5/t5-small"
    inputs = AutoTokenizer.from_pretrained(name)("the digit seven", return_tensors="pt")
    expected = T5EncoderModel.from_pretrained(name)(**inputs).last_hidden_state[0]
    torch.testing.assert_close(load_text_encoder(name).encode(["the digit seven"])[0], expected)
    spec = describe_pair("builtin", name)
    assert (spec.text_encoder, spec.text_width) == (name, 512)
