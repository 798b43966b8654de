version: 1
id: transfer
owner: payouts
description: Is called by other flows. Its credit has no ladder, so a refusal fails it and stops the branch beside that.
input: transfer.requested
output: transfer.made
schemas:
  transfer.requested:
    properties: {name: {type: string}, trouble: {type: string}}
    required: [name, trouble]
nodes:
  - {id: debit, type: agent, params: {agent: teller, input: {what: "debit {{input.name}}"}}}
  - id: credit
    type: agent
    params: {agent: teller, input: {what: "credit {{input.name}}", trouble: "{{input.trouble}}"}}
  - {id: book, type: agent, params: {agent: clerk, input: {what: "book {{input.name}}"}}}
  - id: done
    type: output
    params: {value: {texts: ["{{debit.output.text}}", "{{credit.output.text}}", "{{book.output.text}}"]}}
edges:
  - {from: debit, to: credit}
  - {from: debit, to: book}
  - {from: credit, to: done}
  - {from: book, to: done}
