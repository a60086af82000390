"""A task's questions and a model's answers in words. The harness itself keeps indices and log-likelihoods."""

from typing import Any

import numpy as np

SOMETHING_ELSE = "(something else)"


def question_of(task: Any, document: Any) -> tuple[str, str]:
    """The question, without any examples or chat template, and the answer that is expected."""
    question, expected, choices = task.doc_to_text(document), task.doc_to_target(document), _choices(task, document)
    if getattr(task, "multiple_input", 0):  # as in WinoGrande, the choices are beginnings for one ending
        question, expected = f"… {expected}", question
    right = expected if isinstance(expected, list) else [expected]
    words = (choices[each] if isinstance(each, int) and 0 <= each < len(choices) else each for each in right)
    return str(question).strip(), " or ".join(str(each).strip() for each in words)


def answer_of(task: Any, document: Any, metric: str, replies: Any) -> str:
    """What the model wrote, after the filter, or the choice that this metric takes it to have made."""
    if task.OUTPUT_TYPE == "loglikelihood" and len(replies) == 1:
        _, is_greedy = replies[0]
        return question_of(task, document)[1] if is_greedy else SOMETHING_ELSE
    if task.OUTPUT_TYPE != "multiple_choice" or not (choices := _choices(task, document)):
        return " | ".join(str(reply).strip() for reply in replies)
    if metric == "exact_match":
        greedy = (choice for choice, (_, is_greedy) in zip(choices, replies, strict=False) if is_greedy)
        return next(greedy, SOMETHING_ELSE).strip()
    # After the choices' log-likelihoods may come those that they have without the question.
    scores, unprompted = np.split(np.array([likelihood for likelihood, _ in replies]), [len(choices)])
    if metric == "acc_norm":
        scores /= [len(choice) for choice in choices]
    elif metric == "acc_bytes":
        scores /= [len(choice.encode()) for choice in choices]
    elif metric == "acc_mutual_info":
        scores -= unprompted
    return choices[scores.argmax()].strip()


def _choices(task: Any, document: Any) -> list[str]:
    return [] if task.get_config("doc_to_choice") is None else [*map(str, task.doc_to_choice(document))]
