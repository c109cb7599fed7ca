# Several tools, in parallel or one after another.
agent: assistant
tags: multi-tool
expect: {max_duplicates: 0}
cases:
  - name: two prices at once
    input: What do a helmet and a lock cost together?
    expect:
      contains: 75
      max_steps: 2
      calls:
        - {tool: price, arguments: {item: helmet}}
        - {tool: price, arguments: {item: lock}}
  - name: four prices at once
    input: What do a helmet, a lock, a bell and a pump cost together?
    expect: {contains: 105, calls: {tool: price, times: 4}}
  - name: stock of two items
    input: How many of the lock and the pump are in stock?
    expect: {contains: [3, 7], only_tools: stock}
  - name: price and stock as JSON
    input: Give me the helmet as JSON with the keys item, euros and in_stock, and nothing else.
    expect:
      tools: [price, stock]
      equals: {item: helmet, euros: 45, in_stock: 12}
      schema: {type: object, required: [euros], properties: {euros: {type: integer}}}
  - name: order then parcel
    input: Where is my order A200?
    expect: {contains: Leeds, order: [order, track], forbidden_tools: refund}
  - name: refund after a look at the order
    input: Refund my order A100, please.
    stubs:
      refund: {result: receipt R-1}
    expect:
      contains: 45
      order: [order, refund]
      calls: {tool: refund, arguments: {order_id: A100, euros: 45}, times: 1}
