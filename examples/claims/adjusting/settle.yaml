version: 1
id: settle
owner: adjusting
description: Draws a complete claim from its policy's limit, has it reviewed, and has it paid.
input: claim.completed
output: claim.paid
# The claims on a policy share its limit. So each waits until the one before it has been paid or undone.
ordered_by: policy
schemas:
  claim.completed:
    properties: {claim: {type: string}, policy: {type: string}, account: {type: string}, cents: {type: integer}}
    required: [claim, policy, account, cents]
nodes:
  - id: draw
    type: agent
    params:
      agent: draw
      input: {claim: "{{input.claim}}", policy: "{{input.policy}}", cents: "{{input.cents}}"}
    undo:
      type: agent
      params: {agent: give_back, input: "{{draw.output}}"}
    errors:
      NOT_COVERED: [{undo: true}]
  - id: review
    type: agent
    params: {agent: review, input: "{{draw.output}}"}
    errors:
      REJECTED: [{undo: true}]
  - id: pay
    type: agent
    params:
      agent: pay
      input: {claim: "{{input.claim}}", account: "{{input.account}}", cents: "{{draw.output.cents}}"}
    errors:
      ACCOUNT_CLOSED: [{undo: true}]
  - id: paid
    type: output
    params:
      value: {claim: "{{input.claim}}", cents: "{{draw.output.cents}}", transfer: "{{pay.output.transfer}}"}
edges:
  - {from: draw, to: review}
  - {from: review, to: pay}
  - {from: pay, to: paid}
