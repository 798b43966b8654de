version: 1
id: trip
owner: trips
description: A saga with a loop beside a slow branch. A declined charge undoes it while that branch may be under way.
input: trip.requested
output: trip.made
schemas:
  trip.requested:
    properties:
      rooms: {type: array, items: {type: string}}
      troubles: {type: object, additionalProperties: {type: string}}
      seconds: {type: number}
    required: [rooms, troubles, seconds]
nodes:
  - id: flight
    type: agent
    params: {agent: work, input: {what: flight}}
    undo:
      type: agent
      params: {agent: work, input: {what: "undo {{flight.output.what}}", trouble: "{{input.troubles['undo flight']}}"}}
  - id: rooms
    type: loop
    params:
      over: "{{input.rooms}}"
      concurrency: 2
      do:
        type: agent
        params: {agent: work, input: {what: "{{item}}", trouble: "{{input.troubles[item]}}"}}
        errors:
          BUSY: [{retry: {attempts: 3, delay: 50ms}}]
        undo:
          type: agent
          params:
            agent: work
            input:
              what: "undo {{rooms.output.what}}"
              trouble: "{{input.troubles['undo ' + item]}}"
              seconds: "{{input.seconds}}"
          errors:
            BUSY: [{retry: {attempts: 2, delay: 50ms}}]
  - id: car
    type: agent
    params: {agent: work, input: {what: car, seconds: "{{input.seconds * 4.0}}"}}
    undo:
      type: agent
      params: {agent: work, input: {what: "undo {{car.output.what}}", trouble: "{{input.troubles['undo car']}}"}}
  - id: charge
    type: agent
    params: {agent: work, input: {what: charge, trouble: "{{input.troubles['charge']}}"}}
    errors:
      DECLINED: [{undo: true}]
  - {id: done, type: output, params: {value: {last: "{{charge.output.what}}"}}}
edges:
  - {from: flight, to: rooms}
  - {from: flight, to: car}
  - {from: rooms, to: charge}
  - {from: charge, to: done}
  - {from: car, to: done}
