"""A model must learn to end its answer with a token that it can produce, and that generation stops at."""

from dataclasses import replace

import torch
from torch.nn.functional import cosine_similarity

from parsp_mm.console import notice
from parsp_mm.model.backbone import Backbone

# Tokens that pretraining never saw keep nearly one row of the head between them.
INDISTINGUISHABLE = 0.999


@torch.no_grad()
def make_end_reachable(backbone: Backbone) -> None:
    """A base model may carry a chat template whose end of turn it has never seen. Its end of text then stands in."""
    if backbone.task_heads or not isinstance(source := backbone.prompter.source, str):
        return
    prompter, head = backbone.prompter, backbone.head_module.weight
    end, eos = prompter.end_token, prompter.tokenizer.eos_token_id
    others = [token for token in prompter.tokenizer.added_tokens_decoder if token != end and token < len(head)]
    if eos in (None, end) or not others:
        return
    if cosine_similarity(head[others].float(), head[end].float()[None]).max() > INDISTINGUISHABLE:
        old, new = prompter.tokenizer.convert_ids_to_tokens([end, eos])
        notice(f"This model cannot tell {old} from other unused tokens, so the chat template ends turns with {new}.")
        backbone.prompting = replace(backbone.prompting, chat_template=source.replace(old, new))
        del backbone.prompter
