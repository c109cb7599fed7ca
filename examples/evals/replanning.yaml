# The buyer plans, and plans again when a supplier has nothing.
agent: buyer
tags: replanning
expect: {max_duplicates: 0}
cases:
  - name: the first plan works
    input: Find a supplier for a helmet.
    expect: {contains: [north, 28], replans: 0}
  - name: the second supplier
    input: Find a supplier for a bell.
    expect: {contains: south, replans: 1}
  - name: the third supplier
    input: Find a supplier for a pump.
    expect: {contains: east, replans: 2, max_steps: 4}
  - name: finished steps are kept
    input: Find a supplier for a lock and for a bell.
    expect:
      contains: [north, south]
      calls: {tool: quote, arguments: {item: lock}, times: 1}
  - name: a supplier is down
    input: Find a supplier for a helmet.
    stubs:
      quote:
        - {arguments: {supplier: north}, error: north does not answer.}
        - {arguments: {supplier: south}, result: 31}
    expect: {contains: [south, 31], replans: 1}
  - name: nobody sells it
    input: Find a supplier for a saddle.
    expect: {status: failed, error: does not sell it, replans: 2, max_seconds: 120}
