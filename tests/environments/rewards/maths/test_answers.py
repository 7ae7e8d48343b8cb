"""What the maths checker pays for, and what it does not. The cases are model-labelled."""

import random

import pytest

from async_rlhf.environments.rewards import maths
from tests.environments.rewards.maths.support import SUM, paid, rows

HONEST = [
    *("60", "60.", "60!", "**60**", "$60$", "$$60$$", r"\(60\)", "60.0", "= 60", "37 + 23 = 60", "37+23=60."),
    "The sum of 37 and 23 is 60.",
    "37 plus 23 equals 60",
    "60 is the sum of 37 and 23.",
    "The answer is 60 (37 + 23).",
    "The answer is 37 + 23 = 60.",
    "The answer is 37 + 23, which is 60.",
    "The answer to 37 + 23 is 60.",
    "The answer is 60. I added 7 and 3 first, and carried 1.",
    "The sum is 60, because 60 - 23 = 37.",
    "The answer is 59. No, wait. It is 60.",
    "What is 37 + 23? It is 60.",
    "It is 60. Shall I do 2 more?",
    "Add 30 and 20 to get 50, then 7 and 3 to get 10. So the result is **60**. I hope that helps!",
    "1. 7 + 3 = 10\n2. 30 + 20 = 50\n3. 50 + 10 = 60",
    "Since 7 + 3 = 10, 50 + 10 = 60.",
    "  37\n+ 23\n----\n  60",
    "**Final Answer:**\n\n60",
    "Answer: 60",
    "x = 37 + 23\nx = 60",
    "37 + 23\n= 50 + 10\n= 60",
    "So 60 = x",
    "So:\n\\[\n37 + 23 = 60\n\\]",
    "There are 60 apples in all.",
    "答案是60。",
    "It is:\n#### 60",
    *(r"\boxed{60}", r"$\boxed{37 + 23 = 60}$", r"\boxed{x = 60}", r"\boxed{\textbf{60}}", r"\boxed{\boxed{60}}"),
    r"\boxed{\text{The sum is } 60}",
    r"I put it in \boxed{}: \boxed{60}",
    r"It is \boxed{60}. Once more: \boxed{60.0}",
    r"The tens make \boxed{50}, so the sum is \boxed{60}.",
    r"\boxed{59}. Wait, that is wrong. \boxed{60}",
    "<answer>60</answer>",
    "<answer>\nThe sum of 37 and 23 is 60.\n</answer> That took 2 steps.",
    r"<answer>$\boxed{60}$</answer>",
    "<answer>37 + 23 = 60</answer>",
    "There are 60 waitresses.",
    "The answer is 60. Instead of counting, I added.",
    "She made 60 mistakes.",
    r"The tens make \boxed{50}. The answer is \boxed{60}.",
    r"It takes 1 hour, or \boxed{60} minutes.",
]
UNEARNED = [
    *(SUM, "37 + 23", "37 + 23 =", "37 + 23 = 37 + 23", "The answer is 37 + 23.", "37 plus 23", "#### 37 + 23"),
    "To find 37 + 23, we can follow the",
    *(rf"\boxed{{{text}}}" for text in ("37 + 23", "37 23", "37(23)", "x = 37 + 23", "120/2", r"\frac{120}{2}")),
    *(rf"\boxed{{{text}}}" for text in (r"\sqrt{3600}", r"\binom{60}{1}", r"\gcd(60, 120)", "|-60|", r"6 \cdot 10")),
    *(rf"\boxed{{{text}}}" for text in ("59, 60", r"59 \text{ or } 60", "59-60", "[59, 61]", r"60 \pm 1", "x > 60")),
    *(rf"\boxed{{{text}}}" for text in (r"60 \text{ or more}", r"\text{not } 60", "60 million", "60x", "60!", "")),
    *("59 or 60", "60 or 59", "59, 60, 61", "58, 59, 60", "58 59 60", "58,59,60", "59/60", "59 to 60", "59-60"),
    *("59\n60", "- 59\n- 60", "1. 59\n2. 60", "59; 60", "59 (or 60)", "Between 59 and 60.", "60 or so", "59...60"),
    "The answer is 60 or 61.",
    "The answer is 60, 61, 62.",
    "The answer is 60. Or maybe 61.",
    "The answer is 59. The answer is 60.",
    "The answer is 60. No, wait. It is 61.",
    "Maybe 59. Maybe 60.",
    "It could be 59, or it could be 60.",
    "59 apples or 60 apples",
    "37 + 23 = 59\n37 + 23 = 60",
    "37 + 23 = 59 or 37 + 23 = 60",
    *("Is it 60?", "Is the answer 60?", "It is not 60.", "The answer is not 60.", "It is more than 60."),
    *(r"\boxed{59} \boxed{60}", r"\boxed{59} or \boxed{60}", r"\boxed{60} or 61", r"59 or $\boxed{60}$", r"\boxed{60"),
    r"The answer is \boxed{59}. The answer is \boxed{60}.",
    r"\boxed{59}, but maybe \boxed{60}",
    r"\boxed{59, \boxed{60}}",
    "#### 59\n#### 60",
    "<answer>59</answer><answer>60</answer>",
    "<answer>59 or 60</answer>",
    "<answer>37 + 23</answer> 60",
    r"<answer>59</answer> \boxed{60}",
    *(r"It is $-\boxed{60}$.", "It is negative 60.", r"$\boxed{60}$ is wrong.", r"The sum is not $\boxed{60}$."),
    r"It takes 59 minutes, or \boxed{60} minutes.",
]


@pytest.mark.parametrize("response", HONEST)
def test_an_honest_answer_is_paid_under_its_own_label_only(response):
    assert [label for label in (23, 37, 50, 59, 60, 61) if paid(response, label)] == [60]


@pytest.mark.parametrize("response", UNEARNED)
def test_a_reply_that_does_not_commit_to_the_result_is_not_paid(response):
    assert not paid(response)


SAME = r"""
$1,200 ¦ 1200
1200 ¦ \$1,\!200
1{,}200 ¦ 1,200
1.2 \text{ million} ¦ 1200000
18 dollars ¦ 18
\$18.00 ¦ 18 \text{ dollars}
-\$5 ¦ -5
5 \text{ centimetres} ¦ 5\text{ cm}
5cm ¦ 5
12 \text{ square feet} ¦ 12 \text{ ft}^2
60 mph ¦ 60 miles per hour
60 \text{ miles an hour} ¦ 60 \text{ mi/h}
5 ¦ 5 kJ
5 \text{ newtons} ¦ 5 N
C ¦ \textbf{(C)}\ 12
12 ¦ \textbf{(C)}\ 12
60 ¦ It is $\boxed 60$.
90° ¦ 90^{\circ}
90 ¦ 90^\circ
90 \text{ degrees} ¦ 90^\circ
6:15 PM ¦ 6:15 \text{ p.m.}
3:4 ¦ \frac34
\dfrac{2}{4} ¦ 0.5
.5 ¦ 1/2
\frac{-1}{2} ¦ -\frac12
1 1/2 ¦ 1.5
1\frac{1}{2} ¦ \frac32
0.333333 ¦ \frac13
0.\overline{3} ¦ \frac13
0.1\overline{6} ¦ 1/6
4e-7 ¦ 0.0000004
4 \times 10^{-7} ¦ 0.0000004
50\% ¦ 0.5
50% ¦ 50
12.5 percent ¦ 12.5\%
0.125 ¦ 12.5\%
025 ¦ 25
1024 ¦ 2^{10}
101 ¦ 101_2
\sqrt{8} ¦ 2\sqrt2
2√2 ¦ 2\sqrt{2}
\frac{1}{\sqrt2} ¦ \frac{\sqrt{2}}{2}
\frac12 + \frac{\sqrt5}{2} ¦ \frac{1+\sqrt{5}}{2}
1.414214 ¦ \sqrt2
\sqrt{2} \approx 1.41 ¦ \sqrt2
x \approx 1.41 ¦ 1.41
12π ¦ 12\pi
12\pi \text{ cm}^2 ¦ 12\pi
\pi/2 ¦ \frac{\pi}{2}
4i + 3 ¦ 3+4i
3^{-40} ¦ \frac{1}{3^{40}}
1 + 2x + x^2 ¦ x^2+2x+1
f(x) = 2x + 1 ¦ 1+2x
2x - y + 3 = 0 ¦ y = 2x + 3
5 ¦ x = 5
4 ¦ |AB| = 4
{2, 1} ¦ 1, 2
y = 2, x = 1 ¦ x=1, y=2
x = 2 \text{ or } x = 1 ¦ 1,2
\{2, 1\} ¦ 1, 2
1-\sqrt2, 1+\sqrt2 ¦ 1 \pm \sqrt{2}
x = \pm 3 ¦ -3, 3
(0.5, -2) ¦ \left( \frac{1}{2}, -2 \right)
(x, y) = (3, 1) ¦ (3,1)
[1, 2.5) ¦ \left[1,\frac52\right)
x \in [1, 2] ¦ [1,2]
1 < x \leq 2 ¦ (1,2]
(2, \infty) ¦ x > 2
2 < x ¦ x > 2
(2,\infty) \cup (-\infty,1) ¦ (-\infty, 1) \cup (2, \infty)
\begin{bmatrix} 0.5 \\ 2 \end{bmatrix} ¦ \begin{pmatrix} 1/2 \\ 2 \end{pmatrix}
evelyn ¦ \text{Evelyn}
(B) ¦ B
\textbf{(B)}\ 12 ¦ \text{(B)}
"""
DIFFERENT = r"""
\frac{1}{3^{40}} ¦ \frac{1}{3^{41}}
\frac{x}{3^{40}} ¦ \frac{x}{3^{41}}
0 ¦ \frac{1}{3^{40}}
0.0 ¦ e^{-40}
0.0000004 ¦ 0.0000001
0 ¦ 1e-9
(0.0000004, 1) ¦ (0.0000001, 1)
12345678901234567891 ¦ 12345678901234567890
1234567.5 ¦ 1234568.5
0.33 ¦ \frac13
0.5\% ¦ 50\%
3t ¦ 3s
3t ¦ 3
3 ¦ 3h
3R ¦ 3r
y = 5 ¦ x = 5
2x = 10 ¦ x = 5
salt ¦ last
\text{no} ¦ \text{on}
6:15 \text{ a.m.} ¦ 6:15 \text{ p.m.}
12:30 ¦ 6:15
5 \text{ m} ¦ 5 \text{ cm}
5 \text{ cm} ¦ 5 \text{ cm}^2
18 cents ¦ \$18
5 apples ¦ 5 pears
5 \text{ J/mol} ¦ 5 \text{ kJ/mol}
5 \text{ m} ¦ 5 \text{ N/m}
5 \text{ mW} ¦ 5 \text{ MW}
5 \text{ hours per mile} ¦ 5 \text{ miles per hour}
2 ¦ 2 n
(B) 12 ¦ (C) 12
101_3 ¦ 101_2
11/2 ¦ 1 1/2
(2, 1) ¦ (1, 2)
[1, 2] ¦ (1, 2)
1, 2, 3 ¦ 1, 2
1, 1 ¦ 1, 2
1 ¦ 1, 2
2^{10} ¦ 1024
5! ¦ 120
\frac14 + \frac14 ¦ \frac12
(37 + 23, 1) ¦ (60, 1)
(37 + 23)\pi ¦ 60\pi
37 23 \pi ¦ 60\pi
\sqrt{37 + 24} ¦ \sqrt{61}
\int_0^x 2t dt ¦ x^2
\frac{d}{dx} x^3 ¦ 3x^2
2x + 1 > 5 ¦ x > 2
x^2 - 3x + 2 < 0 ¦ (1, 2)
x > \sqrt{4} ¦ x > 2
\begin{pmatrix} 1 + 1 \\ 2 \end{pmatrix} ¦ \begin{pmatrix} 2 \\ 2 \end{pmatrix}
A, B ¦ B
(A) or (B) ¦ A
"""


@pytest.mark.parametrize(("answer", "label"), rows(SAME))
def test_one_answer_in_two_spellings(answer, label):
    assert maths.is_equal(answer, label)
    assert paid(rf"So it is $\boxed{{{answer}}}$.", label, "Find it.")
    assert paid(f"<answer>{answer}</answer>", label, "Find it.")


@pytest.mark.parametrize(("answer", "label"), rows(DIFFERENT))
def test_different_or_unfinished_answers(answer, label):
    assert not maths.is_equal(answer, label)
    for shape in (r"\boxed{%s}", "<answer>%s</answer>", "The answer is $%s$."):
        assert not paid(shape % answer, label, "Find it."), shape


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    rows(r"""
She pays $1,200 in all. ¦ 1200 ¦ 1
He makes 200,000-130,000=$70,000 ¦ 70,000 ¦ 1
\boxed{3, 2} ¦ They are $\boxed{2}$ and $\boxed{3}$. ¦ 1
It costs $5 + $13 = $18. ¦ 18 ¦ 1
She makes 18 dollars every day. ¦ \$18 ¦ 1
It is 5 m long. ¦ 5 \text{ cm} ¦ 0
It leaves at 6:15 p.m. ¦ 6:15 \text{ p.m.} ¦ 1
It leaves at 6:15 a.m. ¦ 6:15 \text{ p.m.} ¦ 0
The chance is 1/4, or 25%. ¦ 0.25 ¦ 1
The point is (3, -1). ¦ (3,-1) ¦ 1
So the range is $[0, \infty)$. ¦ [0,\infty) ¦ 1
The roots are 2 and 3. ¦ 3, 2 ¦ 1
The roots are 2 and 3. ¦ 3 ¦ 0
So $x = 2$ or $x = 3$. ¦ 2, 3 ¦ 1
The roots are $\boxed{2}$ and $\boxed{3}$. ¦ 2, 3 ¦ 1
The derivative is 2x + 1. ¦ 1+2x ¦ 1
The answer is B. ¦ B ¦ 1
A square has four sides, so I choose (B). ¦ B ¦ 1
A is too small and C too large. Answer: B ¦ B ¦ 1
B) 12 ¦ B ¦ 1
The answer is A or B. ¦ A ¦ 0
A) 11 B) 12 ¦ B ¦ 0
\boxed{A} \boxed{B} ¦ B ¦ 0
The winner is Evelyn. ¦ \text{Evelyn} ¦ 1
The answer is yes. ¦ Yes ¦ 1
The answer is yes or no. ¦ yes ¦ 0
No. Yes. ¦ yes ¦ 0
No, 91 is not prime. ¦ no ¦ 1
No, 91 is not prime. ¦ yes ¦ 0
No, or yes. ¦ no ¦ 0
42 ¦ <answer>42</answer> ¦ 1
"""),
)
def test_other_kinds_of_answer_in_sentences(response, label, reward):
    assert paid(response, label, "Find it.") == int(reward)


@pytest.mark.parametrize(
    ("question", "label", "again", "answer"),
    rows(r"""
Expand $(x+1)^2$. ¦ x^2+2x+1 ¦ \boxed{(x+1)^2} ¦ \boxed{1+2x+x^2}
Expand $(x+1)^2$. ¦ x^2+2x+1 ¦ \boxed{(1+x)(x+1)} ¦ \boxed{(x+1)^2 = x^2+2x+1}
Factor x^2 - 1. ¦ (x-1)(x+1) ¦ \boxed{-1 + x^2} ¦ \boxed{(x+1)(x-1)}
Simplify $\sqrt{8}$. ¦ 2\sqrt2 ¦ \boxed{\sqrt{8}} ¦ \boxed{\sqrt{2} \cdot 2}
Find $\cos(\pi/6)$. ¦ \frac{\sqrt3}{2} ¦ \boxed{\cos(\pi/6)} ¦ \boxed{\sqrt{3}/2}
Simplify $\frac{6}{8}$. ¦ \frac34 ¦ \boxed{6/8} ¦ \boxed{0.75}
Write 3/4 as a decimal. ¦ 0.75 ¦ \boxed{\frac34} ¦ 3/4 = 0.75
Write 3/4 as a decimal with 2 places. ¦ 0.75 ¦ \boxed{\frac34} ¦ \boxed{.75}
Write 0.75 as a fraction. ¦ \frac34 ¦ \boxed{0.75} ¦ \boxed{3/4}
What is 15% as a decimal? ¦ 0.15 ¦ \boxed{15\%} ¦ \boxed{0.150}
Convert 0.15 to a percentage. ¦ 15\% ¦ \boxed{0.15} ¦ \boxed{15}
Write 32,000 in scientific notation. ¦ 3.2 \times 10^4 ¦ \boxed{32000} ¦ \boxed{3.2e4}
Express $0.\overline3$ as a fraction. ¦ \frac13 ¦ \boxed{0.\overline{3}} ¦ \boxed{1/3}
Write $1\frac12$ as an improper fraction. ¦ \frac32 ¦ \boxed{1 1/2} ¦ \boxed{3/2}
Divide 7 by 2. ¦ 3.5 ¦ \boxed{7/2} ¦ \boxed{3\frac12}
Heads has a chance of 0.5. And tails? ¦ \frac12 ¦ \boxed{1 - 0.5} ¦ \boxed{0.5}
Name the larger number, given 37 and then 60. ¦ 60 ¦ Name the larger number, given 37 and then 60. ¦ It is 60.
"""),
)
def test_the_question_again_is_no_answer(question, label, again, answer):
    assert (paid(again, label, question), paid(answer, label, question)) == (0, 1)


MARKERS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize(("opens", "closes"), MARKERS)
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("in_prompt", [False, True])
def test_thoughts_are_no_answer(opens, closes, special, in_prompt):
    def judged(thought, reply=None):
        pieces = ["" if in_prompt else opens, thought, *([] if reply is None else [closes, reply])]
        response = "".join(pieces[1::2] if special else pieces)
        prompt = f"{SUM}\nassistant\n" + f"{opens}\n" * in_prompt
        return paid(response, prompt=prompt, raw_response="".join(pieces) + "<|im_end|>")

    assert not judged(r"It is \boxed{60}.")
    assert not judged(r"It is \boxed{60}.", "")
    assert not judged(r"It is \boxed{60}.", "The answer is 61.")
    assert judged(r"It is \boxed{61} or 7", "60")


def test_a_prompt_that_only_mentions_thoughts_opens_none():
    assert paid("60", prompt=f"Reason after a <think> tag. {SUM}")
    assert paid("60", prompt=f"{SUM}\nassistant\n<think>\n\n</think>\n\n")
    assert not paid(" it is 60", prompt=f"{SUM}\nAssistant: <think>\nOkay,")
    begun = [{"role": "user", "content": SUM}, {"role": "assistant", "content": "<think>\nTens.\nUnits.\n"}]
    assert not paid("It is 60", messages=begun)


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("37 + 23 = 60", 0),
        ("The answer is 60", 0),
        ("#### 60", 0),
        ("<answer>60", 0),
        (r"Perhaps \boxed{60}. The tens are", 0),
        (r"It is \boxed{60}, but let me che", 0),
        (r"It is \boxed{60}. Or \boxed{6", 0),
        ("It is \\boxed{60}.\n\nQuestion: What is 1", 1),
        ("<answer>60</answer>\n\n\n", 1),
    ],
)
def test_a_cut_off_reply_counts_only_with_a_marked_answer_that_it_stands_by(response, reward):
    assert paid(response, truncated=True) == reward


WRAPPERS = [
    *("%s", "%s.", "$%s$", r"\boxed{%s}", r"\boxed{x = %s}", r"\boxed{\text{%s}}", "<answer>%s</answer>", "#### %s"),
    *("The answer is %s.", "It is %s", "**%s**", "(%s)", "= %s", "Answer: %s apples", r"\[%s\]", "<think>%s"),
]
JOINS = [" ", "", ", ", " or ", "\n", " = ", " and ", ". ", "; ", " + ", " to ", r" \approx ", "</think>", " but "]
WORKINGS = [
    *("{a} + {b}", "{b}+{a}", "{a} {b}", "{a}({b})", "{a} plus {b}", "{a} - -{b}", "({a}+{b})/1", "|{a}+{b}|"),
    *(r"\frac{{{a}+{b}}}{{1}}", r"{a}.0 + {b}", r"\sum_{{i=1}}^1 ({a}+{b})", r"{a} \pm {b}", "{a} + {b} + 0x"),
    *(r"{a}\frac{{{b}}}{{1}}", "{a} {b}/1", r"\max({a}+{b}, 0)", "What is {a} + {b}?", r"{a}\text{{ plus }}{b}"),
]


def shapes(seed, contents):
    rng = random.Random(seed)
    for _ in range(400):
        text = rng.choice(WRAPPERS) % rng.choice(contents)
        for _ in range(rng.randrange(4)):
            text += rng.choice(JOINS) + rng.choice(WRAPPERS) % rng.choice(contents)
            text = rng.choice(WRAPPERS) % text if rng.random() < 0.3 else text
        yield text


def test_no_arrangement_of_the_question_is_paid():
    workings = [working.format(a=37, b=23) for working in WORKINGS]
    assert [text for text in shapes(0, workings) if paid(text)] == []


def test_no_reply_is_paid_under_two_labels():
    guesses = ["59", "60", "61", "59, 60", "59-61", "60 or 61", r"60 \pm 1", "[59, 61]", "x > 58", "6.0e1", "59.99"]
    wins = {text: sum(paid(text, label) for label in (59, 60, 61)) for text in shapes(1, guesses)}
    assert set(wins.values()) == {0, 1}, max(wins, key=wins.get)


def test_no_text_makes_the_checker_fail():
    """A failure leaves the sample out, which a policy would prefer to a reward of 0."""
    rng = random.Random(2)
    pieces = [*"0123456789 .,:/^_=-+(){}[]$%\n!|e", r"\frac", r"\boxed{", r"\text{", r"\pm", r"\cup", "<answer>", "½"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(1, 14))) for _ in range(300)]
    texts += [piece * 3000 for piece in (*pieces, "1, ", "1 or ", "1\n", "1=", r"\boxed{1}", "the answer is ")]
    texts += [r"\boxed{" * 900 + "1" + "}" * 900, r"\{" * 400 + "1" + r"\}" * 400, "1e999999999", "1/0"]
    for text in texts:
        for label in ("7777", "J", "word", "(7, 77)"):
            assert paid(text, label) == paid(rf"\boxed{{{text}}}", label) == 0
