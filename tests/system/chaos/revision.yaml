version: 1
id: revision
owner: payouts
description: Goes round a cycle whose parallel branches write shared state, with a timed wait in each round.
input: revision.requested
output: revision.made
max_steps: 100
schemas:
  revision.requested:
    properties: {rounds: {type: integer}}
    required: [rounds]
state:
  round: {initial: 0}
  notes: {reducer: append}
nodes:
  - id: draft
    type: agent
    params: {agent: teller, input: {what: "draft {{state.round + 1}}"}}
    set: {round: "{{state.round + 1}}"}
  - id: facts
    type: agent
    params: {agent: teller, input: {what: "check facts {{state.round}}", seconds: 0.1}}
    set: {notes: "{{facts.output.text}}"}
  - id: style
    type: agent
    params: {agent: clerk, input: {what: "check style {{state.round}}"}}
    timeout: 1h
    set: {notes: "{{style.output.text}}"}
  - {id: rest, type: wait, params: {duration: 100ms}}
  - {id: file, type: agent, params: {agent: teller, input: {what: "file {{size(state.notes)}} notes"}}}
  - {id: done, type: output, params: {value: {rounds: "{{state.round}}", notes: "{{state.notes}}"}}}
edges:
  # In this order the note of `facts` comes first, although that node is the slower one.
  - {from: draft, to: style}
  - {from: draft, to: facts}
  - {from: facts, to: rest}
  - {from: style, to: rest}
  - {from: rest, to: draft, condition: state.round < input.rounds}
  - {from: rest, to: file, default: true}
  - {from: file, to: done}
