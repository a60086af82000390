"""A task's questions and a model's answers in words. The harness itself keeps indices and log-likelihoods."""

from typing import Any

import numpy as np

SOMETHING_ELSE = "(something else)"


class Questions:
    """Those of one of the harness's tasks, by number, without any examples or chat template."""

    def __init__(self, task: Any) -> None:
        self._task, self._documents = task, task.eval_docs

    def asked(self, number: int) -> tuple[str, str]:
        """The question, and the answer that is expected."""
        document, choices = self._documents[number], self._choices(number)
        question, expected = self._task.doc_to_text(document), self._task.doc_to_target(document)
        if getattr(self._task, "multiple_input", 0):  # as in WinoGrande, the choices are beginnings for one ending
            question, expected = f"… {expected}", question
        right = expected if isinstance(expected, list) else [expected]
        words = (choices[each] if isinstance(each, int) and each < len(choices) else each for each in right)
        return str(question).strip(), " or ".join(str(each).strip() for each in words)

    def answer(self, number: int, metric: str, replies: Any) -> str:
        """What the model wrote, after the filter, or the choice that this metric takes it to have made."""
        choices = self._choices(number)
        if self._task.OUTPUT_TYPE == "loglikelihood" and len(replies) == 1:
            _, is_greedy = replies[0]
            return self.asked(number)[1] if is_greedy else SOMETHING_ELSE
        if self._task.OUTPUT_TYPE != "multiple_choice":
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

    def _choices(self, number: int) -> list[str]:
        if self._task.get_config("doc_to_choice") is None:
            return []
        return [str(choice) for choice in self._task.doc_to_choice(self._documents[number])]
