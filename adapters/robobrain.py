"""RoboBrain has Qwen's model types but its own prompts, so a config names it: `adapter: robobrain-2.5`."""

from dataclasses import replace

from parsp_mm import Convention, register_adapter

from .qwen_vl import Qwen3Vl, Qwen25Vl

GROUNDING = Convention(
    prompt="Please provide the bounding box coordinate of the region this sentence describes: <phrase>.",
    numbers="[#, #, #, #]",
)


@register_adapter("robobrain-2.0")
class RoboBrain20(Qwen25Vl):
    """The 3B model. Boxes are in the image's own pixels, for affordances too."""

    grounding = replace(GROUNDING, scale="pixels")
    affordance = replace(
        grounding,
        prompt='You are a robot using the joint control. The task is "<phrase>". '
        "Please predict a possible affordance area of the end effector.",
    )


@register_adapter("robobrain-2.0-thinking")
class ThinkingRoboBrain20(RoboBrain20):
    """The 7B and 32B models, told to answer directly."""

    answer_opening = "<think></think><answer>"
    answer_closing = "</answer>"


@register_adapter("robobrain-2.5")
class RoboBrain25(Qwen3Vl):
    """Places run from 0 to 1000, and an affordance is a point."""

    grounding = GROUNDING
    affordance = Convention(
        prompt="<phrase>. Please provide its 2D coordinates. Answer with one tuple in a list: [(x, y)].",
        numbers="(#, #)",
        answer="[<numbers>]",
    )
