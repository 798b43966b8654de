version: 1
id: settlement
owner: payouts
description: Calls flows from a loop and two deep, beside a slow node. It fails when one of them does, and is redriven.
input: settlement.requested
output: settlement.made
schemas:
  settlement.requested:
    properties:
      transfers:
        type: array
        items:
          type: object
          properties: {name: {type: string}, trouble: {type: string}}
          required: [name, trouble]
      move: {type: string}
      seal: {type: string}
      seconds: {type: number}
    required: [transfers, move, seal, seconds]
nodes:
  - {id: begin, type: agent, params: {agent: teller, input: {what: begin}}}
  - id: each
    type: loop
    params:
      over: "{{input.transfers}}"
      concurrency: 2
      do: {type: agent, params: {agent: transfer, input: {name: "{{item.name}}", trouble: "{{item.trouble}}"}}}
  - {id: rest, type: agent, params: {agent: sweep, input: {move: "{{input.move}}", seal: "{{input.seal}}"}}}
  - {id: watch, type: agent, params: {agent: teller, input: {what: watch, seconds: "{{input.seconds}}"}}}
  - {id: end, type: agent, params: {agent: clerk, input: {what: "end {{size(each.output)}}"}}}
  - id: done
    type: output
    params:
      value:
        transfers: "{{each.output.map(one, one.texts)}}"
        moved: "{{rest.output.moved}}"
        others: ["{{rest.output.sealed}}", "{{watch.output.text}}", "{{end.output.text}}"]
edges:
  - {from: begin, to: each}
  - {from: begin, to: rest}
  - {from: begin, to: watch}
  - {from: each, to: end}
  - {from: rest, to: end}
  - {from: watch, to: end}
  - {from: end, to: done}
