version: 1
id: claim
owner: claims
description: Settles a claim by rule, with a person for an unreadable invoice and a model as the last resort.
input: claim.submitted
output: claim.settled
schemas:
  claim.submitted:
    properties: {claim_id: {type: string}, invoice: {type: string}}
    required: [claim_id, invoice]
nodes:
  - id: read
    type: agent
    params: {agent: read_invoice, input: {text: "{{input.invoice}}"}}
    errors:
      UNREADABLE: [{escalate: clerks}]
  - {id: code, type: agent, params: {agent: validate_code, input: "{{read.output}}"}}
  - {id: rule, type: agent, params: {agent: match_rule, input: "{{read.output}}"}}
  - id: judge
    type: llm
    params:
      prompt: Is treatment {{read.output.code}} at {{read.output.amount}} euros a reasonable claim?
      output: {properties: {covered: {type: boolean}}, required: [covered]}
  - {id: refuse, type: output, params: {value: {claim_id: "{{input.claim_id}}", paid: false, by: code}}}
  - {id: ruled, type: output, params: {value: {claim_id: "{{input.claim_id}}", paid: "{{rule.output.covered}}", by: rule}}}
  - {id: judged, type: output, params: {value: {claim_id: "{{input.claim_id}}", paid: "{{judge.output.covered}}", by: model}}}
edges:
  - {from: read, to: code}
  - {from: code, to: rule, condition: code.output.valid}
  - {from: code, to: refuse, default: true}
  - {from: rule, to: ruled}
  - {from: rule, to: judge, error: NO_RULE}
  - {from: judge, to: judged}
