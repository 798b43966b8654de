version: 1
id: ticket_report
owner: support
description: Each Monday, counts the open tickets and sends the count once a lead has approved it.
input: report.due
output: report.finished
schedule: {cron: "0 9 * * MON", timezone: Europe/Paris}
max_steps: 200
state:
  pages: {reducer: append}
nodes:
  - id: fetch
    type: http
    params:
      url: "{{settings.TICKETS_URL}}/tickets?page={{size(state.pages) + 1}}"
      headers: {Authorization: "Bearer {{secrets.TICKETS_TOKEN}}"}
      response:
        properties: {tickets: {type: array}, more: {type: boolean}}
        required: [tickets, more]
    set: {pages: "{{fetch.output.body.tickets}}"}
  - id: any
    type: condition
    params: {expression: "state.pages.exists(page, size(page) > 0)", error: NO_TICKETS}
  - {id: summary, type: agent, params: {agent: summarise_tickets, input: {pages: "{{state.pages}}"}}}
  - id: approve
    type: approval
    timeout: 2d
    params: {to: support-leads, question: "Send this report?", show: {report: "{{summary.output.text}}"}}
  - id: send
    type: http
    params: {method: POST, url: "{{secrets.REPORT_URL}}", body: {text: "{{summary.output.text}}"}}
  - {id: done, type: output, params: {value: {sent: "{{ran.send}}"}}}
edges:
  - {from: fetch, to: fetch, condition: fetch.output.body.more}
  - {from: fetch, to: any, default: true}
  - {from: any, to: summary}
  - {from: summary, to: approve}
  - {from: approve, to: send, condition: approve.output.approved}
  - {from: approve, to: done, default: true}
  - {from: send, to: done}
