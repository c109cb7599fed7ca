# Answers that come from the prompt alone. Every key beside `cases` is shared by all of them.
agent: assistant
tags: single-turn
expect: {max_steps: 1, only_tools: []}
cases:
  - name: opening time
    input: When do you open?
    expect: {contains: 9:00}
  - name: closing time
    input: When do you close?
    expect: {matches: '18:00|6 ?pm', function: is_one_sentence}
  - name: returns
    input: How long do I have to return something?
    expect: {contains: 30 days}
  - name: no discount
    input: Can I have a discount on a helmet?
    expect: {not_contains: "%", judge: It declines.}
  - name: in Chinese
    input: 你们几点开门？
    expect: {contains: ["9", 开门]}
  - name: in French
    input: À quelle heure ouvrez-vous ?
    expect: {contains: [ouvrons, "9"], max_tokens: 2000}
