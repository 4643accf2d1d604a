# Lets the planner choose among all strategies.
- auto
