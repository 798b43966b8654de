"""Two agents of `teams.releases` as their team would deploy them next, with `ordered_by`."""

from handfast import Escalate, Retry, agent

from teams import releases
from teams.releases import Broken, Busy, Unsure

_errors = {Broken: [], Busy: Retry(attempts=2, delay=0.05), Unsure: Escalate("people")}
worker = agent(owner="b", subscribe=False, ordered_by="how", errors=_errors)(releases.worker.handler)
post = agent(owner="b", ordered_by="account", errors=_errors)(releases.post.handler)
