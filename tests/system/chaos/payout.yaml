version: 1
id: payout
owner: payouts
description: Loops over an object's keys, whose order is random each time, beside a slow node and a node with a ladder.
input: payout.requested
output: payout.made
timeout: 1h
schemas:
  payout.requested:
    properties:
      amounts: {type: object, additionalProperties: {type: integer}}
      seconds: {type: number}
      trouble: {type: string}
    required: [amounts, seconds, trouble]
nodes:
  - {id: open, type: agent, params: {agent: teller, input: {what: open}}}
  - id: pay
    type: loop
    params:
      over: "{{input.amounts.map(k, k)}}"
      concurrency: 3
      do: {type: agent, params: {agent: teller, input: {what: "pay {{item}} {{input.amounts[item]}}"}}}
  - id: confirm
    type: loop
    params:
      over: "{{input.amounts.filter(k, input.amounts[k] > 70)}}"
      concurrency: 1
      do:
        type: agent
        params: {agent: teller, input: {what: "confirm {{item}}", trouble: "{{input.trouble}}"}}
        errors:
          DOWN: [{retry: {attempts: 2, delay: 50ms}}, {fallback: clerk}]
  - {id: audit, type: agent, params: {agent: teller, input: {what: audit, seconds: "{{input.seconds}}"}}}
  - id: notify
    type: agent
    params: {agent: teller, input: {what: notify, trouble: "{{input.trouble}}"}}
    errors:
      DOWN: [{retry: {attempts: 3, delay: 50ms}}, {fallback: clerk}]
  - {id: close, type: agent, params: {agent: clerk, input: {what: "close {{size(pay.output)}}"}}}
  - id: done
    type: output
    params:
      value:
        paid: "{{pay.output.map(one, one.text)}}"
        confirmed: "{{confirm.output.map(one, one.text)}}"
        others: ["{{audit.output.text}}", "{{notify.output.text}}", "{{close.output.text}}"]
edges:
  - {from: open, to: pay}
  - {from: open, to: audit}
  - {from: open, to: notify}
  - {from: pay, to: confirm}
  - {from: confirm, to: close}
  - {from: audit, to: close}
  - {from: notify, to: close}
  - {from: close, to: done}
