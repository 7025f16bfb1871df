
-- Putting back what Redis has lost. Several nodes may each know of a counter, so a marker beside it holds
-- the knowledge that was used: when it dates from, how much was in use then, and how much had survived.
-- The latest knowledge wins, and a node that brings it changes the counter only by the difference.

local MARKER_VALUE = ">BBI7I7I7I7I7"
local MARKER_LIFE, MAX_COUNT = 600e6, 1e14

-- Returns by how much the counter has to change, the receipt of what was put back, and the new marker.
local function restoration(marker, known, known_at, survived, receipt)
  local written, added = now, 0
  if marker and #marker == 37 then
    local _, _, old_written, old_at, old_known, old_survived, old_receipt = unpack_from(MARKER_VALUE, marker)
    -- Knowledge from after the marker was written is about a later loss.
    if known_at <= old_written then
      written, added, survived = old_written, max(0, old_known - old_survived), min(survived, old_survived)
      receipt = added > 0 and old_receipt or receipt
      if old_at > known_at or old_at == known_at and (old_known > known or old_known == 0) then
        known, known_at = old_known, old_at
      end
    end
  end
  marker = pack(MARKER_VALUE, FORMAT, RESTORED, written, known_at, known, survived, receipt)
  return max(0, known - survived) - added, receipt, marker
end

-- A counter that was cleared is known to be empty now, so nothing from before is put back.
local function cleared_marker()
  return pack(MARKER_VALUE, FORMAT, RESTORED, now, now, 0, 0, 0)
end
