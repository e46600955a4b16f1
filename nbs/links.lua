-- Links are written for the repository. On the site, nbs/ is the root.
function Link(link)
  if link.target:match("^%.%./results") or link.target:match("^%.%./data/README") then
    return link.content -- not part of the site
  end
  link.target = link.target:gsub("^%.%./nbs/", "../")
  return link
end
