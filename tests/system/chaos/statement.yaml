version: 1
id: statement
owner: trips
description: Runs for one account at a time. It is retried, fails and is redriven, or is undone.
input: statement.requested
output: statement.made
ordered_by: account
schemas:
  statement.requested:
    properties:
      account: {type: string}
      troubles: {type: object, additionalProperties: {type: string}}
      seconds: {type: number}
    required: [account, troubles, seconds]
nodes:
  - id: lock
    type: agent
    params: {agent: work, input: {what: lock, seconds: "{{input.seconds}}"}}
    undo:
      type: agent
      params: {agent: work, input: {what: "undo {{lock.output.what}}", trouble: "{{input.troubles['undo lock']}}"}}
  - id: total
    type: agent
    params: {agent: work, input: {what: total, trouble: "{{input.troubles['total']}}"}}
    errors:
      BUSY: [{retry: {attempts: 3, delay: 50ms}}]
      DECLINED: [{undo: true}]
  - {id: done, type: output, params: {value: {last: "{{total.output.what}}"}}}
edges:
  - {from: lock, to: total}
  - {from: total, to: done}
