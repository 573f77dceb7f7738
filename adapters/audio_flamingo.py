from parsp_mm import SpeechAdapter, register_adapter


@register_adapter("audioflamingo3")
class AudioFlamingo3(SpeechAdapter):
    """Clips of up to ten minutes, heard in windows."""

    auto_class = "AutoModelForSeq2SeqLM"
    frozen_encoders = ("model.audio_tower", "model.multi_modal_projector")

    @property
    def max_seconds(self) -> float:
        return float(self.processor.max_audio_len)
