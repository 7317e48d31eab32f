#!/bin/sh
# Takes `-o CUBIN -arch CHIP PTX`. Appends the chip and the PTX to $LOG, and runs the real $PTXAS.
echo "$3 $4" >>"$LOG"
cat "$5" >>"$LOG"
exec "$PTXAS" "$@"
