"""Essay feedback, as a flow built in Python. Try it with `handfast dev agents.py`.

Publish each essay with the metadata {"class": ...}. NOTIFY_URL is where a teacher is told of a copy.
"""

from difflib import SequenceMatcher

from handfast import Event, Flow, agent

KNOWN_TEXTS = ["It was the best of times, it was the worst of times."]


class Essay(Event, name="essay.submitted"):
    text: str


class Risk(Event, name="plagiarism.scored"):
    risk: float


@agent(owner="integrity", subscribe=False)
def plagiarism(essay: Essay) -> Risk:
    return Risk(risk=max(SequenceMatcher(None, essay.text, known).ratio() for known in KNOWN_TEXTS))


feedback = Flow(
    "feedback",
    owner="teaching",
    input=Essay,
    output="essay.marked",
    state={"flags": {"reducer": "append"}},
)
start = feedback.transform("start", {"group": "{{metadata.class}}"})
score = feedback.agent("score", plagiarism, "{{input}}")
comment = feedback.llm("comment", "Give a pupil of class {{start.output.group}} feedback on:\n\n{{input.text}}")
notify = feedback.http(
    "notify",
    "{{secrets.NOTIFY_URL}}",
    method="POST",
    body={"class": "{{start.output.group}}", "risk": "{{score.output.risk}}"},
    set={"flags": "teacher notified"},
)
review = feedback.transform("review", None, set={"flags": "to review"})
done = feedback.output(
    "done", {"class": "{{start.output.group}}", "feedback": "{{comment.output.text}}", "flags": "{{state.flags}}"}
)
feedback.chain(start, comment, done)
feedback.edge(start, score)
feedback.edge(score, notify, condition="score.output.risk > 0.95")
feedback.edge(score, review, condition="score.output.risk > 0.6 && score.output.risk <= 0.95")
feedback.edge(notify, done)
feedback.edge(review, done)
