"""VQAv2, from its native files or a hub copy."""

from pathlib import Path
from typing import Any

from parsp_mm import Example, Source, register_format
from parsp_mm.errors import require

from .layouts import expecting, find_folder, is_table, json_value, media_path, table_records


@register_format("vqa")
def read_vqa(source: Source) -> list[Example]:
    """The questions file, with the annotations and the image folder beside it."""
    source.check(options=["annotations", "images", "subset"])
    if is_table(source):
        folder = Path(source.location).parent
        return [_example(where, row, row, row.get("image"), folder) for where, row in table_records(source)]
    path = Path(source.location)
    with expecting(path, "VQA's questions file"):
        content = json_value(path)
        questions, split = content["questions"], content.get("data_subtype") or path.stem.split("_")[-2]
    name = path.name.replace("OpenEnded_", "").replace("questions", "annotations")
    answers = path.parent / source.options.get("annotations", name)
    with expecting(answers, "VQA's annotations file"):
        annotations = {row["question_id"]: row for row in json_value(answers)["annotations"]}
    images = find_folder(source, path.parent, [split, f"images/{split}", f"../{split}"])
    examples = []
    for number, row in enumerate(questions, start=1):
        with expecting(where := f"{path}, row {number}", "a VQA question"):
            require(row["question_id"] in annotations, f"{where}: {answers.name} has no question {row['question_id']}")
            image = images / f"COCO_{split}_{int(row['image_id']):012}.jpg"
            examples.append(_example(where, row, annotations[row["question_id"]], image, images))
    return examples


def _example(where: str, question: Any, annotation: Any, image: Any, folder: Path) -> Example:
    with expecting(where, "a VQA question with its image and answers"):
        require(bool(annotation["answers"]), f"{where}: no answers; those of VQA's test split are not public")
        require(image is not None, f"{where}: no image")
        return Example(
            question["question"].strip(),
            annotation.get("multiple_choice_answer") or "",
            answers=[(one["answer"] if isinstance(one, dict) else one).strip() for one in annotation["answers"]],
            answer_type=annotation.get("answer_type") or "",
            image=media_path(where, image, folder),
            origin=where,
        )
