from dfm.models.dit.architecture import DiTArchitecture

TINY_DIT = DiTArchitecture(
    num_layers=2, hidden_size=72, ffn_hidden_size=96, num_attention_heads=6, latent_channels=4, text_width=16
)
