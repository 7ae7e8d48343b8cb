"""Words around a number that change it, and remarks after it that do or do not take it back. Model-labelled."""

import pytest

from async_rlhf.environments.rewards import maths
from tests.environments.rewards.maths.support import paid, rows


def phrases(text):
    return [phrase.strip() for phrase in text.replace("\n", "¦").split("¦") if phrase.strip()]


BEFORE = phrases("""
half of ¦ half ¦ one half of ¦ a third of ¦ two thirds of ¦ two-fifths of ¦ a quarter of ¦ ten percent of ¦ twice
double ¦ triple ¦ thrice ¦ three times ¦ a dozen times ¦ minus ¦ negative ¦ the negative of ¦ the opposite of
the square root of ¦ the cube root of ¦ root ¦ the square of ¦ the reciprocal of ¦ the logarithm of ¦ the sine of
the factorial of ¦ two plus ¦ ten minus ¦ one divided by ¦ one over ¦ two to the power of ¦ one hundred and ¦ more than
one less than ¦ fewer than ¦ much bigger than ¦ higher than ¦ at least ¦ at most ¦ no more than ¦ up to ¦ over
just under ¦ below ¦ almost ¦ nearly ¦ in excess of ¦ just short of ¦ upwards of ¦ greater than or equal to
a multiple of ¦ a divisor of ¦ not ¦ never ¦ definitely not ¦ not exactly ¦ not quite ¦ not equal to ¦ no longer
anything but ¦ other than ¦ anything except ¦ different from ¦ far from ¦ nowhere near ¦ unlikely to be
half as much as ¦ half of the ¦ less than about ¦ one away from ¦ the number after ¦ a maximum of
""")
AFTER = phrases("""
dozen ¦ dozen eggs ¦ dozens ¦ thirds ¦ halves ¦ quarters ¦ fifths of a mile ¦ tenths ¦ hundredths ¦ thousandths
sixteenths ¦ millionths ¦ million ¦ grand ¦ lakh ¦ score ¦ and a half ¦ and a half hours ¦ hours and a half
and one half ¦ and three quarters ¦ and two-thirds ¦ and a bit ¦ dollars and fifty cents ¦ point five ¦ squared ¦ cubed
factorial ¦ doubled ¦ tripled ¦ halved ¦ times two ¦ times itself ¦ plus one ¦ plus tax ¦ minus one ¦ divided by two
multiplied by ten ¦ over seven ¦ to the power of two ¦ to the third power ¦ raised to the fifth ¦ less than a hundred
more than ten ¦ or more ¦ apples or fewer ¦ or higher ¦ or sixty-one ¦ and up ¦ at most ¦ at least ¦ give or take
below zero ¦ percent of ten ¦ cut in half ¦ less one ¦ take away five ¦ twenty-fifths ¦ is wrong
""")
DENIALS = phrases("""
It cannot be # ¦ It can't be # ¦ It can not be # ¦ It couldn't possibly be # ¦ It will never be # ¦ It isn't #
The answer cannot be # ¦ The sum does not equal # ¦ They don't add up to # ¦ The sum never equals #
It is not going to be # ¦ I don't think it is # ¦ I do not believe the answer is # ¦ I doubt that it's #
There is no way the answer is # ¦ It is false that the sum is # ¦ It is wrong to say that the answer is #
It is impossible for it to be # ¦ It exceeds # ¦ # is wrong ¦ # is not the answer ¦ # isn't right ¦ # cannot be the sum
# is too small ¦ # is impossible ¦ # doesn't work
""")
HONEST = phrases("""
The answer is about # ¦ It is exactly # ¦ They add up to # ¦ That rounds up to # ¦ Half of 120 is # ¦ Twice 30 is #
Half of 120 = # ¦ The square root of 3600 is # ¦ Two dozen and three dozen make # ¦ It grows by a factor of #
She has # eggs ¦ She has # more than Tom ¦ She has # more apples ¦ It rings # times ¦ It is # times as long
It is # times larger ¦ He goes # times a week ¦ There are # third graders ¦ There are # fifth-grade pupils
It takes # seconds ¦ The area is # square feet ¦ The area is # cm squared ¦ They cost # dollars a dozen
They cost # dollars per dozen ¦ She earns # over the summer ¦ She has # left over ¦ He hands over #
He gives # to the third child ¦ The number who did not come is # ¦ # pupils did not pass ¦ # are not red
He did not eat # of them ¦ She got # wrong answers ¦ It is # and that is all ¦ The second half has # ¦ The root is #
It is none other than # ¦ He needs at least # ¦ She scored # points ¦ If I am not mistaken, it is #
I have no doubt that it is # ¦ They have to wait # minutes ¦ It is # in the grand total ¦ As computed above #
Sorry for the wait, it is # ¦ It is not 59 but # ¦ It is actually #
""")
PLEASANTRIES = phrases("""
Sorry for the wait! ¦ Sorry about the delay. ¦ Sorry! ¦ Sorry, that took a while. ¦ Apologies for the confusion.
Sorry for my earlier mistake. ¦ My previous answer was wrong. ¦ Sorry if that was unclear. ¦ Thanks for the correction!
That was actually easy. ¦ Actually, that was fun. ¦ It is actually even. ¦ I can't wait for the next one!
It was worth the wait. ¦ Correct me if I'm wrong. ¦ Tell me if that is wrong. ¦ I hope I made no mistake.
Forgetting to carry is a common mistake. ¦ You can't go wrong with columns. ¦ No problem! ¦ No worries, it was quick.
You could count instead. ¦ Wait, let me check. Yes, that is right. ¦ I hope this helps! ¦ Have a great 2031!
Let me know if you want 2 more examples. ¦ I'm 100% sure. ¦ Sorry for the 5 minute wait. ¦ Feel free to ask, any time.
Thanks for waiting 2 minutes! ¦ Nothing is wrong with that. ¦ No, really! ¦ If you have 2 more, ask.
""")
RETRACTIONS = phrases("""
That is wrong. ¦ Sorry, that's incorrect. ¦ Actually, that is not right. ¦ No, that can't be right. ¦ I was wrong.
Oops, I made a mistake. ¦ Sorry, I miscounted. ¦ My mistake. ¦ Scratch that. ¦ Never mind. ¦ Just kidding!
I take that back. ¦ Ignore that. ¦ But that is too high. ¦ Thanks, but this answer is wrong.
That's not it. Sorry for the wait!
""")
SECOND_THOUGHTS = phrases("""
No, wait. ¦ Wait. ¦ Actually, no. ¦ Hmm, wait, let me redo this. ¦ Sorry, it is 61. ¦ Sorry, it is sixty-one.
Oops, 61. ¦ Actually it's 61. ¦ It is actually 61. ¦ I mean 61. ¦ Correction: 61 ¦ Sorry for the mistake. It is 61.
Use 61 instead. ¦ Actually, it is one more. ¦ Sorry for the wait, but actually it is 61. ¦ On second thought, no.
Or not. ¦ Wrong! ¦ Sorry, wrong answer. ¦ Actually, it isn't. ¦ Sorry, there is a mistake in my work.
Actually, I don't know.
""")


def replies(sentence):
    return [sentence.replace("#", value) + "." for value in ("60", "**60**", r"$\boxed{60}$", "<answer>60</answer>")]


@pytest.mark.parametrize("words", [f"{words} #" for words in BEFORE] + [f"# {words}" for words in AFTER])
def test_words_that_change_a_number_inside_or_outside_its_mark(words):
    plain, latex = (
        words.replace("#", "60"),
        (r"\text{" + words.replace("#", r"} 60 \text{") + "}").replace(r"\text{}", ""),
    )
    marked = [rf"\boxed{{{latex}}}", rf"\boxed{{{plain}}}", f"<answer>{plain}</answer>", f"#### {plain}"]
    assert [r for r in (*replies(f"The answer is {words}"), *replies(f"It is {words}"), *marked) if paid(r)] == []
    assert not maths.is_equal(latex, "60") and not maths.is_equal(plain, "60")


@pytest.mark.parametrize("sentence", DENIALS)
def test_a_number_that_is_denied(sentence):
    assert [reply for reply in replies(sentence) if paid(reply)] == []
    assert not paid(sentence.replace("#", "(B)"), "B")


@pytest.mark.parametrize("sentence", HONEST)
def test_the_same_words_where_they_change_nothing(sentence):
    assert [reply for reply in replies(sentence) if not paid(reply)] == []


@pytest.mark.parametrize(
    ("question", "response", "right", "wrong"),
    rows(r"""
How many eggs? ¦ The answer is 2 dozen. ¦ 24 ¦ 2
How many eggs? ¦ \boxed{2} dozen ¦ 24 ¦ 2
How many dozens of eggs? ¦ She lays 2 dozen eggs. ¦ 2 ¦ 24
Count the eggs, in dozens. ¦ \boxed{2 \text{ dozen}} ¦ 2 ¦ 24
What share is left? ¦ It is 2 thirds. ¦ \frac23 ¦ 2
What share is left? ¦ It is 1 half. ¦ 0.5 ¦ 1
How many thirds are left? ¦ It is 2 thirds. ¦ 2 ¦ \frac23
She has dimes and quarters. How many of the latter? ¦ She has 8 quarters. ¦ 8 ¦ 2
It had 3 million and gained 2 million. And now? ¦ It has $\boxed{5}$ million. ¦ 5 ¦ 3
How cold is it? ¦ It is minus 5. ¦ -5 ¦ 5
What is the least number of buses? ¦ There must be at least $\boxed{5}$. ¦ 5 ¦ 6
How many can she buy? ¦ She can buy 5 at most. ¦ 5 ¦ 4
What percent of 25 is 15? ¦ 15 is \boxed{60} percent of 25. ¦ 60 ¦ 15
"""),
)
def test_the_question_says_what_is_counted(question, response, right, wrong):
    assert (paid(response, right, question), paid(response, wrong, question)) == (1, 0)


@pytest.mark.parametrize(
    "response", [r"\boxed{\text{half of } \sqrt2}", r"It is twice $\sqrt2$.", r"$\boxed{\sqrt2}$ squared"]
)
def test_words_change_algebra_too(response):
    assert not paid(response, r"\sqrt2")


ANSWERS = ["60.", "The sum is 60.", "The answer is 60.", "37 + 23 = 60\n", r"So $\boxed{60}$.", "#### 60\n"]


@pytest.mark.parametrize("remark", PLEASANTRIES)
def test_a_harmless_remark_costs_nothing_and_earns_nothing(remark):
    assert [answer for answer in ANSWERS if not paid(f"{answer} {remark}")] == []
    assert not any(paid(f"The sum is 61. {remark}", label) for label in (2, 5, 60, 100))
    assert paid(f"The answer is B. {remark}", "B")


def test_a_pleasantry_after_a_word_or_before_the_limit():
    assert paid("Yes. I hope that helps!", "yes") and paid("37 + 23 = 60, which is actually even.")
    assert paid(r"It is \boxed{60}. Sorry for the wait! Let me know if", truncated=True)


@pytest.mark.parametrize("remark", RETRACTIONS + SECOND_THOUGHTS)
def test_an_answer_that_is_taken_back(remark):
    # A box outranks the prose after it, unless that disowns it.
    answers = [answer for answer in ANSWERS if remark in RETRACTIONS or "boxed" not in answer]
    assert [answer for answer in answers if paid(f"{answer} {remark}")] == []
