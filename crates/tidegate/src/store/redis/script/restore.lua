
-- Putting back what Redis has lost. Several nodes may each know of a counter, so a marker beside it holds
-- the knowledge that was used: its time and server, how much was in use then, and how much had survived.
-- The latest knowledge wins, and a node that brings it changes the counter only by the difference.

local MARKER_VALUE = ">BBI7I7I7I7I7I7"
local MARKER_LIFE, MAX_COUNT = 600e6, 1e14

-- The least that either of two nodes saw survive. If the earlier knowledge is from another server and shows
-- no loss, the counter only moved, and what was charged after that move must not pass for lost.
local function least_survived(later, earlier)
  if earlier.server ~= later.server and earlier.survived >= earlier.known then
    return later.survived
  end
  return min(later.survived, earlier.survived)
end

-- Returns by how much the counter has to change, the receipt of what was put back, and the new marker.
local function restoration(marker, known, known_at, known_on, survived, receipt)
  local new = { at = known_at, server = known_on, known = known, survived = survived }
  local written, added = now, 0
  if marker and #marker == 44 then
    local old = {}
    local old_written, old_receipt
    old_written, old.at, old.server, old.known, old.survived, old_receipt =
      select(3, unpack_from(MARKER_VALUE, marker))
    -- Knowledge from after the marker was written is about a later loss.
    if known_at <= old_written then
      written, added = old_written, max(0, old.known - old.survived)
      receipt = added > 0 and old_receipt or receipt
      if old.at > known_at or old.at == known_at and (old.known > known or old.known == 0) then
        new, old = old, new
      end
      new.survived = least_survived(new, old)
    end
  end
  marker = pack(MARKER_VALUE, FORMAT, RESTORED, written, new.at, new.server, new.known, new.survived, receipt)
  return max(0, new.known - new.survived) - added, receipt, marker
end

-- A counter that was cleared is known to be empty now, so nothing from before is put back.
local function cleared_marker()
  return pack(MARKER_VALUE, FORMAT, RESTORED, now, now, 0, 0, 0, 0)
end
