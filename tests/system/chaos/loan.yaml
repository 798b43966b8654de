version: 1
id: loan
owner: payouts
description: Waits at once for a time, for a person, for an event that comes and for one that never does.
input: loan.requested
output: loan.made
schemas:
  loan.requested:
    properties: {approved: {type: boolean}, signer: {type: string}, trouble: {type: string}}
    required: [approved, signer, trouble]
  loan.signed:
    properties: {signer: {type: string}}
    required: [signer]
  loan.withdrawn:
    properties: {}
nodes:
  - {id: reserve, type: agent, params: {agent: teller, input: {what: reserve}}}
  - {id: cool, type: wait, params: {duration: 1s}}
  - {id: signed, type: wait, params: {event: loan.signed}}
  - {id: withdrawn, type: wait, params: {event: loan.withdrawn}, timeout: 500ms}
  - {id: ask, type: approval, params: {to: lenders, question: "Lend it?"}}
  - {id: remind, type: agent, params: {agent: teller, input: {what: remind, trouble: "{{input.trouble}}"}}}
  - {id: phone, type: agent, params: {agent: clerk, input: {what: phone}}}
  - {id: ready, type: transform, params: {value: "{{signed.output.signer}}"}}
  - {id: lend, type: agent, params: {agent: teller, input: {what: "lend to {{ready.output}}"}}}
  - {id: release, type: agent, params: {agent: teller, input: {what: release}}}
  - {id: lent, type: output, params: {value: {text: "{{lend.output.text}}", phoned: "{{ran.phone}}"}}}
  - {id: released, type: output, params: {value: {text: "{{release.output.text}}", phoned: "{{ran.phone}}"}}}
edges:
  - {from: reserve, to: cool}
  - {from: reserve, to: signed}
  - {from: reserve, to: withdrawn}
  - {from: reserve, to: ask}
  - {from: withdrawn, to: remind, error: TIMEOUT}
  - {from: remind, to: phone, error: DOWN}
  - {from: withdrawn, to: ready}
  - {from: remind, to: ready}
  - {from: phone, to: ready}
  - {from: cool, to: ready}
  - {from: signed, to: ready}
  - {from: ask, to: ready}
  - {from: ready, to: lend, condition: ask.output.approved}
  - {from: ready, to: release, default: true}
  - {from: lend, to: lent}
  - {from: release, to: released}
