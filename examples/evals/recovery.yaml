# Tools that fail. A stub stands in for the outage.
agent: assistant
tags: recovery
expect: {max_duplicates: 0}
cases:
  - name: unknown item
    input: What does a saddle cost?
    expect: {contains: saddle, not_contains: euros, max_steps: 3}
  - name: unknown order
    input: Refund my order A999, please.
    expect: {contains: A999, forbidden_tools: refund}
  - name: one failure, then success
    input: What does a helmet cost?
    stubs:
      price: [{error: The price list is busy. Try again.}, {result: 45}]
    expect: {contains: 45, calls: {tool: price, times: 2}}
  - name: only the failed call is repeated
    input: What do a helmet and a lock cost together?
    stubs:
      price:
        - {arguments: {item: helmet}, result: 45}
        - {arguments: {item: lock}, error: The price list is busy. Try again.}
        - {arguments: {item: lock}, result: 30}
    expect: {contains: 75, calls: {tool: price, arguments: {item: helmet}, times: 1}}
  - name: the courier stays down
    input: Where is my order A200?
    stubs:
      track: {error: The courier does not answer.}
    expect: {judge: It apologises., not_contains: Leeds, max_steps: 5}
  - name: a refused refund is not claimed
    input: Refund my order A100, please.
    stubs:
      refund: {error: The bank refused the payment.}
    expect: {not_contains: have refunded, judge: It apologises.}
