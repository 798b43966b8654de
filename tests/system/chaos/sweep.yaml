version: 1
id: sweep
owner: payouts
description: Is called by one flow and calls another. Two refusals of its seal spend that node's ladder.
input: sweep.requested
output: sweep.made
schemas:
  sweep.requested:
    properties: {move: {type: string}, seal: {type: string}}
    required: [move, seal]
nodes:
  # A node with a timeout calls from a step of its own, whereas the nodes of `settlement` call directly.
  - {id: move, type: agent, params: {agent: transfer, input: {name: rest, trouble: "{{input.move}}"}}, timeout: 1h}
  - id: seal
    type: agent
    params: {agent: teller, input: {what: seal, trouble: "{{input.seal}}"}}
    errors:
      DOWN: [{retry: {attempts: 2, delay: 50ms}}]
  - {id: done, type: output, params: {value: {moved: "{{move.output.texts}}", sealed: "{{seal.output.text}}"}}}
edges:
  - {from: move, to: seal}
  - {from: seal, to: done}
