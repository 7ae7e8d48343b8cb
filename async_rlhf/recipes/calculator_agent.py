"""A multi-turn agent in OpenRLHF's form: the policy may call a calculator before it answers.

    async-rlhf train --recipe agent --actor.model_name_or_path MODEL

The policy writes <calc>12 * 34</calc> and reads <result>408</result>, until it writes <answer>408</answer>.
"""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor

MAX_CALLS = 4
MAX_EXPRESSION_LENGTH = 200
OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """The value of an expression in + - * / and brackets. The policy's text is parsed, and never run."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        return "error: too long"
    try:
        value = evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.10g}"
    except ZeroDivisionError:
        return "error: division by zero"
    except (SyntaxError, ValueError, OverflowError):
        return "error: use numbers, + - * / and brackets"


def evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if abs(number) < 1e30:
            return Fraction(str(number))
        case ast.UnaryOp(op=op) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(node.operand))
        case ast.BinOp(op=op) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(node.left), evaluate(node.right))
    raise ValueError("not arithmetic")


class Calculator(AgentInstanceBase):
    """One episode's tool: it answers each calculation, and rewards the right final answer."""

    def __init__(self) -> None:
        self.calls = 0

    async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        call = re.search(r"<calc>(.*?)</calc>", states["action_text"], re.DOTALL)
        answer = re.search(r"<answer>(.*?)</answer>", states["action_text"], re.DOTALL)
        feedback, correct = "", False
        if answer:
            correct = answer[1].strip().replace(",", "") == str(states["label"])
        elif call and self.calls < MAX_CALLS:
            self.calls += 1
            feedback = f"<result>{calculate(call[1])}</result>"
        return {
            "rewards": float(correct),
            "environment_feedback": feedback,
            "done": not feedback,
            "extra_logs": {"tool_calls": self.calls},
        }


class AgentExecutor(MultiTurnAgentExecutor):
    """The agent that the trainer loads from this file. It plays each episode with a new `Calculator`."""

    def __init__(self) -> None:
        super().__init__(Calculator)

    async def execute(
        self,
        prompt: str,
        label: Any,
        sampling_params: Any,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: Any,
        images: Any = None,
    ) -> dict[str, Any]:
        if label == "":
            raise ValueError("The calculator agent needs labels: pass --data.label_key label.")
        # A turn ends at a closing tag, so that the policy cannot invent the calculator's result.
        sampling_params.stop = ["</calc>", "</answer>"]
        sampling_params.include_stop_str_in_output = True
        return await super().execute(prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine, images)
